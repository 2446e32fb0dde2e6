"""The storage of the torch engine's KV cache: its budget, its shape and its pages."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from hpo.config.worker_schema import RolloutConfig
from hpo.families.adapter import FAMILIES, family_of
from hpo.families.parts import Heads
from hpo.models.loading import head_sizes
from hpo.plan.budgets import CPU_CACHE_GIB, GIB


def cache_budget(rollout: RolloutConfig, device: torch.device | None) -> int:
    """Return the cache's budget in bytes: `kv_cache_gib`, or else a share of the given GPU, or the CPU's default."""
    if rollout.kv_cache_gib is not None or device is None or device.type == "cpu":
        return int((rollout.kv_cache_gib or CPU_CACHE_GIB) * GIB)
    return int(rollout.gpu_memory_utilization * torch.cuda.get_device_properties(device).total_memory)


@dataclass(frozen=True)
class KVShape:
    """What a model keeps of each token, and of each sequence."""

    layers: tuple[Heads | None, ...]  # None for a recurrent layer.
    dtype: torch.dtype
    device: torch.device
    kinds: tuple[str, ...] = ()  # The config's `layer_types`.
    state_bytes: int = 0  # Those of one sequence's recurrent states and convolution tails.

    @classmethod
    def of(cls, model: Any) -> "KVShape":
        """Return the shape that the model's adapter states. Without one, every layer is taken to be attention."""
        config, dtype = model.config.get_text_config(), model.dtype
        numbers = range(config.num_hidden_layers)
        if FAMILIES.find(config.model_type) is None:
            by_layer = (
                config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config] * len(numbers)
            )
            sizes = (head_sizes(by_layer[layer]) for layer in numbers)
            return cls(tuple(Heads(queries, keys, size, size) for queries, keys, size in sizes), dtype, model.device)
        family = family_of(config)
        layers = tuple(map(family.heads, numbers))
        mixers = [family.mixer(layer) for layer in numbers if layers[layer] is None]
        state_bytes = sum(mixer.state * torch.float32.itemsize + mixer.tail * dtype.itemsize for mixer in mixers)
        return cls(layers, dtype, model.device, tuple(config.to_dict().get("layer_types") or ()), state_bytes)

    @cached_property
    def stored(self) -> dict[int, Heads]:
        """Return the layers that have keys and values of their own."""
        return {layer: heads for layer, heads in enumerate(self.layers) if heads and heads.has_own_keys}

    def source_of(self, layer: int) -> int:
        """Return the layer whose keys and values this one reads: itself, or the last one of its kind that has any."""
        return max(n for n in self.stored if n <= layer and (not self.kinds or self.kinds[n] == self.kinds[layer]))

    @property
    def heads(self) -> int:
        """Return the fewest key heads that a layer has."""
        return min((heads.keys for heads in self.stored.values()), default=1)

    @cached_property
    def bytes_per_token(self) -> int:
        return (
            sum(heads.keys * (heads.key_size + heads.value_size) for heads in self.stored.values())
            * self.dtype.itemsize
        )

    def bytes_of(self, rows: int, width: int) -> int:
        """Return the size of a cache with so many rows, of so many tokens each."""
        return rows * (width * self.bytes_per_token + self.state_bytes)


class KVPages:
    """The keys and values of each page, in a slot of one tensor for each layer."""

    def __init__(self, shape: KVShape, page_tokens: int) -> None:
        self.shape, self.slots = shape, 0
        # Each is [parts, slots, heads, tokens, head size]. A layer's keys and values are two parts of one tensor, which
        # halves the number of copies, unless their sizes differ.
        self.layers: list[Tensor] = []
        places = {}
        for layer, heads in shape.stored.items():
            first = len(self.layers)
            sizes = dict.fromkeys((heads.key_size, heads.value_size))
            for size in sizes:
                empty = 2 // len(sizes), 0, heads.keys, page_tokens, size
                self.layers.append(torch.empty(empty, dtype=shape.dtype, device=shape.device))
            places[layer] = first, len(self.layers) - 1
        self._places = {layer: places[shape.source_of(layer)] for layer, heads in enumerate(shape.layers) if heads}

    def read(self, layer: int, slots: slice = slice(None), width: int | None = None) -> tuple[Tensor, Tensor]:
        """Return views of the keys and values that a layer attends to, each [slots, heads, width, head size]."""
        keys, values = self._places[layer]
        return self.layers[keys][0, slots, :, :width], self.layers[values][-1, slots, :, :width]

    def write(self, layer: int, slots: Tensor, places: Tensor, key: Tensor, value: Tensor) -> None:
        """Store each token's key and value at its slot and place, unless they are an earlier layer's."""
        if layer in self.shape.stored:
            keys, values = self._places[layer]
            self.layers[keys][0][slots, :, places] = key
            self.layers[values][-1][slots, :, places] = value

    def move(self, sources: Tensor, targets: Tensor) -> None:
        for layer in self.layers:
            layer[:, targets] = layer[:, sources]

    def resize(self, slots: int) -> None:
        """Reallocate the cache and keep what fits. Only one layer at a time is held twice."""
        if slots == self.slots:
            return
        kept = min(slots, self.slots)
        for number, old in enumerate(self.layers):
            # The pages start as zeros, because a masked NaN still spoils the product of weights and values.
            self.layers[number] = old.new_zeros(old.shape[0], slots, *old.shape[2:])
            self.layers[number][:, :kept] = old[:, :kept]
        self.slots = slots
