"""What is particular to each family of models. Nothing here imports torch or transformers."""

from hpo.families import built_in
from hpo.families.adapter import Family, register_family
from hpo.families.parts import Block, Experts, Heads
from hpo.families.vision import Tower, Vision, register_vision

__all__ = ["Block", "Experts", "Family", "Heads", "Tower", "Vision", "register_family", "register_vision"]

built_in.import_adapters()
