"""Ulysses sequence parallelism: to mix tokens, a rank swaps all heads of its tokens for some heads of all tokens."""

import math
from dataclasses import dataclass

from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn.functional import pad

from hpo.attention.interface import Attention
from hpo.parallel.process_groups import AllToAll
from hpo.recurrent.interface import Recurrence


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
        key, value = (_enough_for_each_rank(part, self.group) for part in (key, value))
        query, key, value = (_all_tokens(part, self.group) for part in (query, key, value))
        own_sinks = None if sinks is None else sinks.chunk(self.group.size())[self.group.rank()]
        return _all_heads(self.inner(query, key, value, scale, window, layer, softcap, own_sinks), self.group)


@dataclass(frozen=True)
class UlyssesRecurrence:
    """The delta rule's heads are independent, as attention's are, and so are a convolution's channels."""

    inner: Recurrence  # The recurrence over the tokens of all the group's ranks, in rank order.
    group: ProcessGroup

    def convolve(self, inputs: Tensor, weight: Tensor, bias: Tensor | None, layer: int) -> Tensor:
        ranks, rank, channels = self.group.size(), self.group.rank(), len(weight)
        if spare := -channels % ranks:  # The ranks must exchange equal parts.
            inputs, weight = pad(inputs, (0, spare)), pad(weight, (0, 0, 0, spare))
        own_bias = None if bias is None else pad(bias, (0, spare)).chunk(ranks)[rank]
        output = self.inner.convolve(_all_tokens(inputs, self.group), weight.chunk(ranks)[rank], own_bias, layer)
        return _all_heads(output, self.group)[:, :channels]

    def delta_rule(
        self, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, layer: int
    ) -> Tensor:
        query, key = (_enough_for_each_rank(part, self.group) for part in (query, key))
        query, key, value, log_decay, beta = (
            _all_tokens(part, self.group) for part in (query, key, value, log_decay, beta)
        )
        return _all_heads(self.inner.delta_rule(query, key, value, log_decay, beta, layer), self.group)


def _enough_for_each_rank(part: Tensor, group: ProcessGroup) -> Tensor:
    """Repeat heads that several others share, until every rank can have those that go with its own."""
    copies = math.lcm(part.shape[1], group.size()) // part.shape[1]
    return part.repeat_interleave(copies, dim=1) if copies > 1 else part


def _all_tokens(part: Tensor, group: ProcessGroup) -> Tensor:
    """Swap [this rank's tokens, heads, ...] for [tokens, this rank's heads, ...]."""
    return AllToAll.apply(part.unflatten(1, (group.size(), -1)).transpose(0, 1), group).flatten(0, 1)


def _all_heads(part: Tensor, group: ProcessGroup) -> Tensor:
    """Undo `_all_tokens`."""
    return AllToAll.apply(part.unflatten(0, (group.size(), -1)), group).transpose(0, 1).flatten(1, 2)
