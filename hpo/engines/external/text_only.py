"""The parts of a multimodal model that text never passes through. Without images, engines get no weights for them."""

from collections.abc import Set
from typing import Any


def unused_towers(model: Any, shows_images: bool = False) -> frozenset[str]:
    """Return the names of the modules beside the language model, such as a vision tower, if no image goes there."""
    if shows_images or model.config.get_text_config() is model.config:
        return frozenset()
    children = dict(model.base_model.named_children())
    others = frozenset(name for name, child in children.items() if child is not model.get_decoder())
    return others if len(others) < len(children) else frozenset()  # Otherwise the base model is the language model.


def is_for_text(weight_name: str, towers: Set[str]) -> bool:
    """Return whether a weight is in no tower. Any part of its name may match, as each library has its own prefix."""
    return towers.isdisjoint(weight_name.split("."))
