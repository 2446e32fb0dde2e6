"""Cutting a batch into micro-batches: a pure function of the rows' lengths."""

from bisect import bisect_left, insort
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from hpo.config.passes import Batching


def prefix_numbers(uids: Iterable[Hashable], prompts: Iterable[np.ndarray]) -> list[int]:
    """A number for each row, the same for the rows of a group whose prompts are equal."""
    content: dict[int, bytes] = {}  # A group's rows usually hold the very same array, which is then read once.
    numbers: dict[tuple[Hashable, bytes], int] = {}
    result = []
    for uid, prompt in zip(uids, list(prompts), strict=True):
        if id(prompt) not in content:
            content[id(prompt)] = np.asarray(prompt, dtype=np.int64).tobytes()
        result.append(numbers.setdefault((uid, content[id(prompt)]), len(numbers)))
    return result


def plan_micro_batches(
    prefixes: Sequence[int], prompt_lengths: Sequence[int], response_lengths: Sequence[int], batching: Batching
) -> list[list[int]]:
    """The rows of each micro-batch.

    - Every row is in exactly one micro-batch.
    - A micro-batch is within the budget, counting a shared prompt once, unless it is a single row.
    - Rows that share a prompt stay together whenever they fit the budget.
    """
    rows = range(len(prefixes))
    if batching.max_tokens is None:
        size = batching.max_rows or max(len(rows), 1)
        return [list(rows[start : start + size]) for start in range(0, len(rows), size)]
    groups: dict[int, list[int]] = {}
    for row in rows:
        groups.setdefault(prefixes[row] if batching.share_prefix else row, []).append(row)
    pieces, sizes = [], []
    for group in groups.values():
        prompt = prompt_lengths[group[0]]
        for members in _fill_bins([response_lengths[row] for row in group], batching.max_tokens - prompt):
            pieces.append([group[member] for member in members])
            sizes.append(prompt + sum(response_lengths[row] for row in pieces[-1]))
    bins = _fill_bins(sizes, batching.max_tokens)
    return [sorted(row for piece in members for row in pieces[piece]) for members in bins]


def _fill_bins(sizes: Sequence[int], capacity: int) -> list[list[int]]:
    """Best-fit decreasing. An item over the capacity gets a bin to itself."""
    bins: list[list[int]] = []
    room: list[tuple[int, int]] = []  # (space left, bin), sorted.
    for item in sorted(range(len(sizes)), key=lambda item: -sizes[item]):
        tightest = bisect_left(room, (sizes[item], 0))
        if tightest < len(room):
            space, number = room.pop(tightest)
        else:
            space, number = capacity, len(bins)
            bins.append([])
        bins[number].append(item)
        insort(room, (space - sizes[item], number))
    return bins
