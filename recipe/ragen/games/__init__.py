"""RAGEN's environments. Importing them registers them, and loads neither their extras nor their data."""

from recipe.ragen.games import bandit, frozen_lake, sokoban, webshop  # noqa: F401
from recipe.ragen.games.game import GAMES, Game, Outcome, register_game

__all__ = ["GAMES", "Game", "Outcome", "register_game"]
