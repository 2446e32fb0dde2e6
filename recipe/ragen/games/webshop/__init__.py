"""Find and buy the product that an instruction describes, in a shop of text pages."""

from recipe.ragen.games.webshop.play import WebShop

__all__ = ["WebShop"]
