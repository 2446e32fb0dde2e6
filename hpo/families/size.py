"""How many numbers a model holds, and how many a token leaves in it, worked out from its config alone."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from hpo.families.adapter import FAMILIES, Family
from hpo.families.model_config import WHOLE, packing_obstacle
from hpo.families.parts import Block, Heads
from hpo.families.vision import Tower, vision_of

_REQUIRED = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads")


@dataclass(frozen=True)
class ModelSize:
    """The sizes of a model whose rows are packed. Its family's adapter says what its layers are made of."""

    config: Mapping[str, Any]
    family: str
    vocabulary: int
    hidden: int
    layers: int
    heads: tuple[Heads | None, ...]  # Those of each layer. A recurrent layer has none.
    blocks: tuple[Block, ...]  # Each layer's mixer and MLP together.
    tower: Tower | None = None  # If the model is built with its vision tower.

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "ModelSize | None":
        """Return the sizes, or None if the model is not packed or its config lacks one of them."""
        if packing_obstacle(config) or not all(isinstance(config.get(n), int) and config[n] > 0 for n in _REQUIRED):
            return None
        name, layers = config["model_type"], range(config["num_hidden_layers"])
        family = FAMILIES.get(name)(config)
        try:
            heads, blocks = tuple(map(family.heads, layers)), tuple(family.mixer(n) + family.mlp(n) for n in layers)
            tower = vision(config[WHOLE]).tower() if (vision := vision_of(config.get(WHOLE, {}))) else None
        except (LookupError, TypeError):  # Loading the model reports a damaged config.
            return None
        return cls(config, name, config["vocab_size"], config["hidden_size"], len(layers), heads, blocks, tower)

    @property
    def head_size(self) -> int:
        """The size of the widest query head."""
        return max((heads.key_size for heads in self.heads if heads), default=0)

    @property
    def queries(self) -> int:
        """The width of all query heads together, in the layer where that is most."""
        return max((heads.queries * heads.key_size for heads in self.heads if heads), default=0)

    @property
    def keys(self) -> int:
        """The width of all key heads together, in the layer where that is most."""
        return max((heads.keys * heads.key_size for heads in self.heads if heads), default=0)

    @property
    def cached_by_a_token(self) -> int:
        """The keys and values of one token, over all the layers that have their own."""
        return sum(h.keys * (h.key_size + h.value_size) for h in self.heads if h and h.has_own_keys)

    def state_bytes(self, bytes_a_number: int) -> int:
        """Return the bytes that the recurrent layers hold for one sequence, whatever its length."""
        return sum(4 * block.state + bytes_a_number * block.tail for block in self.blocks)

    @property
    def embedding(self) -> int:
        return self.vocabulary * self.hidden

    @property
    def is_tied(self) -> bool:
        return self.config.get("tie_word_embeddings", self._family_adapter.tied_by_default)

    def parameters(self, with_head: bool = True) -> int:
        embeddings = self.embedding * (2 if with_head and not self.is_tied else 1)
        outside = embeddings + self.hidden + self._count(self._family_adapter.outside_layers())
        return outside + self.tower_parameters + sum(map(self.layer_parameters, range(self.layers)))

    @property
    def tower_parameters(self) -> int:
        return self.tower.parameters if self.tower else 0

    def layer_parameters(self, layer: int) -> int:
        return self._count(self.blocks[layer]) + self._family_adapter.norms_per_layer * self.hidden

    def adapter_parameters(self, rank: int, targets: Any, excluded: Any = None) -> int:
        """Count the parameters of a LoRA adapter. `targets` and `excluded` choose linear layers as peft does."""

        def is_named(name: str, choice: Any) -> bool:
            if isinstance(choice, str):
                return bool(re.fullmatch(choice, name))
            return any(name.endswith(f".{ending}") for ending in choice or ())

        sizes = {f"model.{name}": sum(widths) for name, widths in self._family_adapter.outside_layers().linear.items()}
        for layer, block in enumerate(self.blocks):
            sizes |= {f"model.layers.{layer}.{name}": sum(widths) for name, widths in block.linear.items()}
        chosen = [name for name in sizes if targets in ("all-linear", ["all-linear"]) or is_named(name, targets)]
        return rank * sum(sizes[name] for name in chosen if not is_named(name, excluded))

    def kept_by_a_layer(self) -> tuple[int, int]:
        """Count the activations that the fullest layer keeps for one token's backward pass.

        The first count is of those in the residual stream's dtype, and the second of those in the compute dtype.
        """
        fullest = max(block.activations for block in self.blocks)
        return self._family_adapter.norms_per_layer * self.hidden, 2 * self.hidden + fullest

    @property
    def kept_by_an_unfused_layer(self) -> int:
        """The float32 numbers that the fullest layer keeps besides, if its recurrence runs in plain torch."""
        return max(block.unfused for block in self.blocks)

    @cached_property
    def _family_adapter(self) -> Family:
        return (FAMILIES.find(self.family) or Family)(self.config)

    def _count(self, block: Block) -> int:
        has_bias = self._family_adapter.has_bias
        return block.parameters + sum((ins + has_bias(name)) * outs for name, (ins, outs) in block.linear.items())
