"""Turning blocks into the calls of a kernel: many at once for a variable-length kernel, and else a tile at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from hpo.attention.blocks import Block
from hpo.attention.packing import places_of

_TILE = 512  # The most queries in a call that needs a mask. This bounds the mask's size.
_MOST_SCORES, _LEAST_TILE = 1 << 21, 16  # These bound a head's scores, for a kernel that holds them in memory.


@dataclass(frozen=True)
class Call:
    """Blocks of one kind that have no query in common."""

    queries: slice | Tensor  # The packed indices, block after block.
    keys: slice | Tensor
    causal: bool
    window: int | None  # Only a causal call has one.
    starts_queries: bool  # Whether no earlier call has any of these queries.
    # What a variable-length kernel takes: where each block's queries and keys start, and the most that a block has.
    lengths: tuple[Tensor, Tensor, int, int] | None = None


def calls_in_rounds(blocks: Sequence[Block], firsts: int, window: int | None, device: torch.device) -> list[Call]:
    """Return as few calls as can be. The first takes the first `firsts` blocks, which hold each query once."""
    rounds = [list(blocks[:firsts])]
    for causal in (False, True):
        rounds += _rounds([block for block in blocks[firsts:] if block.causal == causal])
    calls = []
    for number, members in enumerate(rounds):
        sides = [block.queries for block in members], [block.keys for block in members]
        queries, keys = (_index(spans, device) for spans in sides)
        offsets = [torch.tensor([0, *accumulate(map(len, spans))], dtype=torch.int32, device=device) for spans in sides]
        # With at most one query a block, FlashAttention takes a path for decoding, which lays its results out anew.
        lengths = offsets[0], offsets[1], max(2, *map(len, sides[0])), max(map(len, sides[1]))
        calls.append(Call(queries, keys, members[0].causal, None if number else window, not number, lengths))
    return calls


def _rounds(blocks: Sequence[Block]) -> list[list[Block]]:
    """Deal the blocks into rounds in which no query appears twice. Going by first query needs the fewest."""
    rounds: list[list[Block]] = []
    for block in sorted(blocks, key=lambda block: (_lowest(block.queries), -len(block.queries))):
        for members in rounds:
            if _lowest(last := members[-1].queries) + len(last) <= _lowest(block.queries):
                members.append(block)
                break
        else:
            rounds.append([block])
    return rounds


def _lowest(span: range) -> int:
    return min(span[0], span[-1])


def calls_by_tile(
    blocks: Sequence[Block], firsts: int, window: int | None, device: torch.device, holds_scores: bool
) -> list[Call]:
    """Return a call for each block, or several if its mask or its scores would be too large."""
    calls = []
    for number, block in enumerate(blocks):
        own_window = window if number < firsts and window and window < len(block.keys) else None
        size = _TILE if own_window else len(block.queries)
        if holds_scores:
            size = min(max(_MOST_SCORES // min(len(block.keys), own_window or len(block.keys)), _LEAST_TILE), _TILE)
        for queries, keys in _tiles(block, size, own_window):
            indices = _index([queries], device), _index([keys], device)
            calls.append(Call(*indices, block.causal, own_window, number < firsts))
    return calls


def _tiles(block: Block, size: int, window: int | None) -> Iterator[tuple[range, range]]:
    for start in range(0, len(block.queries), size):
        first_key = max(start - window + 1, 0) if window else 0
        yield block.queries[start : start + size], block.keys[first_key : start + size] if block.causal else block.keys


def _index(spans: Sequence[range], device: torch.device) -> slice | Tensor:
    """Return a slice where one will do, since that copies nothing."""
    if all(span.step == 1 for span in spans) and all(one.stop == two.start for one, two in pairwise(spans)):
        return slice(spans[0].start, spans[-1].stop)
    return places_of(spans, device)
