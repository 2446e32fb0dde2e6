"""One rank's share of a packed sequence that several ranks run together."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn.functional import pad

from hpo.attention.interface import Attention, packed_attention
from hpo.attention.packing import PackedRows, Segment, places_of
from hpo.parallel.process_groups import SumOfParts, subgroup
from hpo.parallel.ring import RingAttention, deal_segments
from hpo.parallel.ulysses import UlyssesAttention
from hpo.plan.layout import SequenceSplit


@dataclass(frozen=True)
class SequenceShare:
    input_ids: Tensor
    position_ids: Tensor
    attention: Attention
    wanted: Tensor  # A mask of the requested predictors that lie in this share.
    places: Tensor  # The indices of those predictors within the share.
    group: ProcessGroup | None = None
    # The packed index of each of this rank's tokens, or None if it has them all. Fillers lie past the end.
    tokens: Tensor | None = None
    recurrence: Any = None

    def whole(self, values: Tensor) -> Tensor:
        """Combine the ranks' values, one for each of `places`, so that every rank has a value for each predictor."""
        if self.group is None:
            return values
        return SumOfParts.apply(values.new_zeros(self.wanted.shape).masked_scatter(self.wanted, values), self.group)


def share_of(packed: PackedRows, predictors: Tensor, split: SequenceSplit) -> SequenceShare:
    """Return this rank's share. Tokens are divided among the ring's members, then within each one's Ulysses group."""
    device = packed.input_ids.device
    if split.size == 1:
        attention, wanted = packed_attention(packed.segments, device), torch.ones_like(predictors, dtype=torch.bool)
        return SequenceShare(packed.input_ids, packed.position_ids, attention, wanted, predictors)
    group, length = subgroup(split.size), len(packed.input_ids)
    filler = range(length, length + -length % split.size)
    dealt = deal_segments([*packed.segments, *[Segment(filler, filler)] * bool(filler)], split.ring)
    order = places_of([piece.own[-len(piece.queries) :] for pieces in dealt for piece in pieces], device)
    holder_order = order.argsort()

    attention = packed_attention(dealt[group.rank() // split.ulysses], device)
    if split.ring > 1:
        attention = RingAttention(attention, subgroup(split.ring, stride=split.ulysses), holder_order)
    if split.ulysses > 1:
        attention = UlyssesAttention(attention, subgroup(split.ulysses))

    own = order.chunk(split.size)[group.rank()]
    input_ids, position_ids = (pad(part, (0, len(filler)))[own] for part in (packed.input_ids, packed.position_ids))
    places = holder_order[predictors] - group.rank() * len(own)
    wanted = (places >= 0) & (places < len(own))
    return SequenceShare(input_ids, position_ids, attention, wanted, places[wanted], group, own)
