"""Push every box onto a target."""

from recipe.ragen.games.sokoban.play import Sokoban

__all__ = ["Sokoban"]
