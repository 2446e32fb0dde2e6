"""Ring attention: a rank keeps its own queries, and fetches the keys and values of all tokens a head at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.utils.checkpoint import checkpoint

from hpo.attention.interface import Attention
from hpo.attention.packing import Segment
from hpo.parallel.process_groups import AllGather


def deal_segments(segments: Sequence[Segment], ranks: int) -> list[list[Segment]]:
    """Split every segment among the ranks, and return each rank's pieces. Token counts differ by at most one.

    Later tokens see more keys. To balance the work, each segment is cut into twice as many pieces as there are ranks,
    and rank i takes the i-th piece from the start and the i-th from the end.
    """
    if ranks == 1:
        return [list(segments)]
    dealt: list[list[Segment]] = [[] for _ in range(ranks)]
    held, next_rank = [0] * ranks, 0
    for segment in segments:
        least, spare = divmod(len(segment.own), 2 * ranks)
        sizes = [least] * (2 * ranks)
        for number in range(spare):  # Hand out spare tokens round-robin, continuing from the previous segment.
            rank = (next_rank + number) % ranks
            sizes[rank if number < ranks else -1 - rank] += 1
        next_rank = (next_rank + spare) % ranks
        for number, (start, stop) in enumerate(pairwise([0, *accumulate(sizes)])):
            rank = min(number, 2 * ranks - 1 - number)
            if stop > start:
                queries = range(held[rank], held[rank] + stop - start)
                dealt[rank].append(replace(segment, queries=queries, own=segment.own[:stop]))
                held[rank] = queries.stop
    return dealt


@dataclass(frozen=True)
class RingAttention:
    inner: Attention  # Attention of this rank's queries over all keys, which are in packed order.
    group: ProcessGroup
    holder_order: Tensor  # For each packed token, its index in the concatenation of all ranks' tokens.

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
        layer: int,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        def attend(queries: Tensor, own_keys: Tensor, own_values: Tensor, own_sinks: Tensor | None = None) -> Tensor:
            gathered = AllGather.apply(torch.cat([own_keys, own_values], dim=2), self.group)
            in_order = gathered.flatten(0, 1).index_select(0, self.holder_order)
            keys, values = in_order.split([key.shape[2], value.shape[2]], dim=2)
            return self.inner(queries, keys, values, scale, window, layer, softcap, own_sinks)

        parts = [part.chunk(key.shape[1], dim=1) for part in (query, key, value)]
        heads = zip(*parts, *([] if sinks is None else [sinks.chunk(key.shape[1])]), strict=True)
        # Gather the keys and values again in the backward pass. If saved, they would take full memory on every rank.
        return torch.cat(
            [checkpoint(attend, *head, use_reentrant=False, preserve_rng_state=False) for head in heads], 1
        )
