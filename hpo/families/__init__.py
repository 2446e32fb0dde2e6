"""What is particular to each family of models. Nothing here imports torch or transformers."""

from hpo.families import built_in
from hpo.families.adapter import Family, register_family
from hpo.families.parts import Block, Experts, Heads

__all__ = ["Block", "Experts", "Family", "Heads", "register_family"]

built_in.import_adapters()
