"""Ulysses sequence parallelism: for attention, a rank swaps all heads of its tokens for some heads of all tokens."""

import math
from dataclasses import dataclass

from torch import Tensor
from torch.distributed import ProcessGroup

from hpo.attention.interface import Attention
from hpo.parallel.process_groups import AllToAll


@dataclass(frozen=True)
class UlyssesAttention:
    inner: Attention  # Attention over the tokens of all the group's ranks, in rank order.
    group: ProcessGroup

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
        ranks, kv_heads = self.group.size(), key.shape[1]
        if (copies := math.lcm(kv_heads, ranks) // kv_heads) > 1:  # Every rank needs the KV heads of its queries.
            key, value = (part.repeat_interleave(copies, dim=1) for part in (key, value))
        query, key, value = (
            AllToAll.apply(part.unflatten(1, (ranks, -1)).transpose(0, 1), self.group).flatten(0, 1)
            for part in (query, key, value)
        )
        own_sinks = None if sinks is None else sinks.chunk(ranks)[self.group.rank()]
        output = self.inner(query, key, value, scale, window, layer, softcap, own_sinks)
        return AllToAll.apply(output.unflatten(0, (ranks, -1)), self.group).transpose(0, 1).flatten(1, 2)
