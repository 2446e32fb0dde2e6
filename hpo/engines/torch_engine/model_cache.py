"""Moving rows between transformers' own caches, so that samples can join and leave a batch."""

from collections.abc import Sequence
from copy import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import cache_utils

# These layers hold nothing but keys, values and recurrent states, by row. A subclass may hold more, so it is not known.
_KNOWN_LAYERS = frozenset(
    {
        "DynamicLayer",
        "DynamicSlidingWindowLayer",
        "LinearAttentionLayer",
        "LinearAttentionAndFullAttentionLayer",
        "LinearAttentionAndSlidingWindowAttentionLayer",
    }
)
_STATES = ("conv_states", "recurrent_states")


class Rows(NamedTuple):
    """Some rows of a cache. A row may be listed more than once."""

    cache: Any
    rows: Sequence[int]


def can_move_rows(cache: Any) -> bool:
    return type(cache) is cache_utils.DynamicCache and all(
        type(layer).__module__ == cache_utils.__name__ and type(layer).__name__ in _KNOWN_LAYERS
        for layer in cache.layers
    )


def holds_keys(cache: Any) -> bool:
    return any(getattr(layer, "keys", None) is not None for layer in cache.layers)


def rearranged(batches: Sequence[Sequence[Rows]], widths: Sequence[int], device: torch.device) -> list[Any]:
    """Return a cache for each batch of rows. Its keys are padded or cut on the left, to its width in tokens.

    The old caches are emptied as the new ones fill, so only one layer at a time is held twice.
    """
    indices = [[torch.tensor(part.rows, device=device) for part in parts] for parts in batches]
    caches = [copy(parts[0].cache) for parts in batches]
    for cache in caches:
        cache.layers = []
    for number in range(len(batches[0][0].cache.layers) if batches else 0):
        for cache, parts, rows, width in zip(caches, batches, indices, widths, strict=True):
            cache.layers.append(_joined_layer([part.cache.layers[number] for part in parts], rows, width))
        for parts in batches:
            for part in parts:
                part.cache.layers[number] = None
    return caches


def _joined_layer(layers: Sequence[Any], rows: Sequence[Tensor], width: int) -> Any:
    joined = copy(layers[0])
    vars(joined).update({name: dict(value) for name, value in vars(joined).items() if isinstance(value, dict)})
    if getattr(joined, "keys", None) is not None:
        if joined.is_sliding:
            joined.cumulative_length, width = width, min(width, joined.sliding_window - 1)
        for name in ("keys", "values"):
            parts = [getattr(layer, name)[index] for layer, index in zip(layers, rows, strict=True)]
            setattr(joined, name, torch.cat([_last_tokens(part, width) for part in parts]))
    for name in _STATES:
        for slot, state in getattr(layers[0], name, {}).items():
            if state is not None:
                parts = [getattr(layer, name)[slot][index] for layer, index in zip(layers, rows, strict=True)]
                getattr(joined, name)[slot] = torch.cat(parts)
    return joined


def _last_tokens(part: Tensor, width: int) -> Tensor:
    return torch.nn.functional.pad(part, (0, 0, width - part.shape[-2], 0))  # A negative amount cuts.
