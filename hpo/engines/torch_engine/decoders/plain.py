"""The decoder of any other model, which goes through the model's own forward pass and cache."""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from hpo.engines.sample import Sample
from hpo.engines.torch_engine.decoders.base import Decoder, note_last_experts, want_experts
from hpo.engines.torch_engine.model_cache import Rows, rearranged
from hpo.engines.torch_engine.own_forward import OwnForward

Item = TypeVar("Item")


@dataclass(eq=False)
class _Batch:
    """The samples that go through the model together. A row is None if its sample has left and its cache has not."""

    rows: list[Sample | None]
    cache: Any  # None if the model has no cache, and starts over for each token.

    @property
    def samples(self) -> list[Sample]:
        return [sample for sample in self.rows if sample is not None]


class PlainDecoder(Decoder):
    """This decoder batches samples as far as each still gets the results that it would get alone.

    A prefill is never padded, because padding would enter a recurrent state. Afterwards the caches are joined, with
    their keys padded on the left. If that would change the model's results, only rows of one length share a batch.
    A cache of an unknown class is never touched, so the rows that were prefilled together stay together.
    """

    def __init__(self, model: Any, budget_bytes: int) -> None:
        super().__init__(model, budget_bytes)
        self._forward = OwnForward(model)
        self._batches: list[_Batch] = []

    @property
    def samples(self) -> list[Sample]:
        return [sample for batch in self._batches for sample in batch.samples]

    @property
    def shares_prefill(self) -> bool:
        return self._forward.traits.moves_rows

    def footprint(self, samples: Sequence[Sample]) -> int:
        idle = [batch for batch in self._batches if None in batch.rows and any(s in samples for s in batch.samples)]
        rows = len(samples) + sum(batch.rows.count(None) for batch in idle)
        return self.shape.bytes_of(rows, max(len(sample.context) + sample.room for sample in samples))

    def start(self, samples: Sequence[Sample]) -> Tensor:
        logits = self._prefill(samples)
        return torch.stack([logits[sample] for sample in samples])

    def advance(self) -> Tensor:
        has_cache, rope = self._forward.traits.name is not None, self._forward.rope
        again = [sample for sample in self.samples if not has_cache or rope.switches_at(_length(sample))]
        self.remove(again)
        logits: dict[Sample, Tensor] = {}
        for batch in self._batches:
            logits |= self._next_logits(batch)
        logits |= self._prefill(again)
        return torch.stack([logits[sample] for sample in self.samples])

    def remove(self, samples: Collection[Sample], keep_context: bytes | None = None) -> None:
        leaving = set(samples)
        for batch in self._batches:
            batch.rows = [None if sample in leaving else sample for sample in batch.rows]
        self._batches = [batch for batch in self._batches if batch.samples]
        if self._batches and self._forward.traits.moves_rows:
            self._regroup()

    def free_memory(self) -> None:
        """Nothing is reserved beyond the samples' own caches."""

    def _prefill(self, samples: Sequence[Sample]) -> dict[Sample, Tensor]:
        """Run all that the samples have so far through the model, in one new batch for each length."""
        logits: dict[Sample, Tensor] = {}
        for length, alike in _grouped(samples, _length).items():
            twins = list(_grouped(alike, (lambda s: _ids(s).tobytes()) if self.shares_prefill else id).values())
            forward = partial(self._forward.prefill, np.stack([_ids(same[0]) for same in twins]))
            (last, cache), experts = self._with_experts(want_experts(alike), forward)
            rows = {sample: row for row, same in enumerate(twins) for sample in same}
            for sample, row in rows.items():
                if experts is not None and sample.request.wants_experts:
                    # A model that starts over for each token would otherwise pile up copies of its earlier experts.
                    known = length - 1 if sample.own_length else 0
                    own = experts[row * length + known : (row + 1) * length]
                    sample.note_experts(known, own.copy() if known else own)
            if len(rows) > len(twins):
                (cache,) = rearranged([[Rows(cache, list(rows.values()))]], [length], self.shape.device)
            self._batches.append(_Batch(list(rows), cache))
            logits |= {sample: last[row] for sample, row in rows.items()}
        return logits

    def _next_logits(self, batch: _Batch) -> dict[Sample, Tensor]:
        tokens = np.array([[0 if sample is None else sample.tokens[-1]] for sample in batch.rows])
        # An idle row is as long as the others, because only rows of one length are left in a cache like that.
        lengths = [_length(sample or batch.samples[0]) for sample in batch.rows]
        forward = partial(self._forward.step, tokens, batch.cache, lengths)
        (last, batch.cache), experts = self._with_experts(want_experts(batch.samples), forward)
        note_last_experts(batch.rows, experts)
        return {sample: row for sample, row in zip(batch.rows, last, strict=True) if sample is not None}

    def _regroup(self) -> None:
        """Drop the rows of the samples that have left, and join the rows that can go through the model together."""

        def kind(sample: Sample) -> Hashable:
            return self._forward.rope.frequencies_at(_length(sample)) if self._forward.traits.pads else _length(sample)

        places = {s: (batch, row) for batch in self._batches for row, s in enumerate(batch.rows) if s is not None}
        unchanged = {tuple(batch.rows): batch for batch in self._batches}
        self._batches, moved, parts, widths = [], [], [], []
        for samples in _grouped(places, kind).values():
            if (batch := unchanged.get(tuple(samples))) is None:
                moved.append(batch := _Batch(list(samples), None))
                sources = _grouped(samples, lambda sample: places[sample][0])
                parts.append([Rows(old.cache, [places[s][1] for s in some]) for old, some in sources.items()])
                widths.append(max(map(_length, samples)) - 1)  # The last token has not been through the model.
            self._batches.append(batch)
        for batch, cache in zip(moved, rearranged(parts, widths, self.shape.device), strict=True):
            batch.cache = cache


def _length(sample: Sample) -> int:
    return len(sample.request.prompt_ids) + len(sample.tokens)


def _ids(sample: Sample) -> np.ndarray:
    return np.concatenate([sample.request.prompt_ids, sample.tokens]).astype(np.int64)


def _grouped(items: Iterable[Item], key: Callable[[Item], Any]) -> dict[Any, list[Item]]:
    groups: dict[Any, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
