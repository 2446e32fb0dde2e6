"""One rank's share of a packed sequence that several ranks run together."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn.functional import pad

from hpo.attention.interface import Attention, packed_attention
from hpo.attention.packing import PackedRows, Segment, places_of
from hpo.parallel.process_groups import SumOfParts, subgroup
from hpo.parallel.ring import RingAttention, deal_segments
from hpo.parallel.ulysses import UlyssesAttention, UlyssesRecurrence
from hpo.plan.layout import SequenceSplit
from hpo.recurrent.interface import Recurrence
from hpo.recurrent.tree import TreeRecurrence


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
    recurrence: Recurrence | None = None  # A ring has none, since it cannot run recurrent layers.

    def whole(self, values: Tensor) -> Tensor:
        """Combine the ranks' values, one for each of `places`, so that every rank has a value for each predictor."""
        if self.group is None:
            return values
        return SumOfParts.apply(scattered(values, self.wanted), self.group)


def scattered(values: Tensor, mask: Tensor) -> Tensor:
    """Return the values in the places where `mask` is true, and 0 elsewhere. Each may be a vector."""
    places = mask[..., None] if values.ndim > 1 else mask
    return values.new_zeros(*mask.shape, *values.shape[1:]).masked_scatter(places, values)


def share_of(packed: PackedRows, predictors: Tensor, split: SequenceSplit) -> SequenceShare:
    """Return this rank's share. Tokens are divided among the ring's members, then within each one's Ulysses group."""
    device = packed.input_ids.device
    if split.size == 1:
        attention = packed_attention(packed.segments, device, packed.both_ways)
        wanted = torch.ones_like(predictors, dtype=torch.bool)
        whole = TreeRecurrence(packed.segments, device)
        return SequenceShare(packed.input_ids, packed.position_ids, attention, wanted, predictors, recurrence=whole)
    group, length = subgroup(split.size), len(packed.input_ids)
    filler = range(length, length + -length % split.size)
    segments = [*packed.segments, *[Segment(filler, filler)] * bool(filler)]
    dealt = deal_segments(segments, split.ring)
    order = places_of([piece.own[-len(piece.queries) :] for pieces in dealt for piece in pieces], device)
    holder_order = order.argsort()

    attention = packed_attention(dealt[group.rank() // split.ulysses], device, packed.both_ways)
    if split.ring > 1:
        attention = RingAttention(attention, subgroup(split.ring, stride=split.ulysses), holder_order)
    if split.ulysses > 1:
        attention = UlyssesAttention(attention, subgroup(split.ulysses))
    recurrence = UlyssesRecurrence(TreeRecurrence(segments, device), group) if split.ring == 1 else None

    own = order.chunk(split.size)[group.rank()]
    input_ids, position_ids = (
        pad(part, (0, len(filler)))[..., own] for part in (packed.input_ids, packed.position_ids)
    )
    places = holder_order[predictors] - group.rank() * len(own)
    wanted = (places >= 0) & (places < len(own))
    return SequenceShare(input_ids, position_ids, attention, wanted, places[wanted], group, own, recurrence)
