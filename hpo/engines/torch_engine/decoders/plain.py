"""The decoder of any other model, which goes through the model's own forward pass and cache."""

import inspect
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from hpo.engines.sample import Sample
from hpo.engines.torch_engine.decoders.base import Decoder, note_last_experts, want_experts
from hpo.engines.torch_engine.model_cache import Rows, can_move_rows, holds_keys, rearranged
from hpo.engines.torch_engine.rope_limits import RopeLimits

Item = TypeVar("Item")
_CACHE_NAMES = ("past_key_values", "cache_params")  # Recurrent models use the second.
_PROBE_TOKENS, _PROBE_PADDING = (11, 5, 17), 7


@dataclass(eq=False)
class _Batch:
    """The samples that go through the model together. A row is None if its sample has left and its cache has not."""

    rows: list[Sample | None]
    cache: Any  # None if the model has no cache, and starts over for each token.

    @property
    def samples(self) -> list[Sample]:
        return [sample for sample in self.rows if sample is not None]


@dataclass(frozen=True)
class _CacheTraits:
    name: str | None  # The argument and the output that hold the cache.
    moves_rows: bool = False
    holds_keys: bool = True
    pads: bool = False  # Whether rows of different lengths can share a batch.


class PlainDecoder(Decoder):
    """This decoder batches samples as far as each still gets the results that it would get alone.

    A prefill is never padded, because padding would enter a recurrent state. Afterwards the caches are joined, with
    their keys padded on the left. If that would change the model's results, only rows of one length share a batch.
    A cache of an unknown class is never touched, so the rows that were prefilled together stay together.
    """

    def __init__(self, model: Any, budget_bytes: int) -> None:
        super().__init__(model, budget_bytes)
        self._rope = RopeLimits(model)
        self._takes_positions = "position_ids" in inspect.signature(model.forward).parameters
        self._batches: list[_Batch] = []

    @property
    def samples(self) -> list[Sample]:
        return [sample for batch in self._batches for sample in batch.samples]

    @property
    def shares_prefill(self) -> bool:
        return self._traits.moves_rows

    def footprint(self, samples: Sequence[Sample]) -> int:
        idle = [batch for batch in self._batches if None in batch.rows and any(s in samples for s in batch.samples)]
        rows = len(samples) + sum(batch.rows.count(None) for batch in idle)
        return self.shape.bytes_of(rows, max(len(sample.context) + sample.room for sample in samples))

    def start(self, samples: Sequence[Sample]) -> Tensor:
        logits = self._prefill(samples)
        return torch.stack([logits[sample] for sample in samples])

    def advance(self) -> Tensor:
        again = [s for s in self.samples if self._traits.name is None or self._rope.switches_at(_length(s))]
        self.remove(again)
        logits = {}
        for batch in self._batches:
            logits |= self._step(batch)
        logits |= self._prefill(again)
        return torch.stack([logits[sample] for sample in self.samples])

    def remove(self, samples: Collection[Sample], keep_context: bytes | None = None) -> None:
        leaving = set(samples)
        for batch in self._batches:
            batch.rows = [None if sample in leaving else sample for sample in batch.rows]
        self._batches = [batch for batch in self._batches if batch.samples]
        if self._batches and self._traits.moves_rows:
            self._regroup()

    def free_memory(self) -> None:
        """Nothing is reserved beyond the samples' own caches."""

    def _prefill(self, samples: Sequence[Sample]) -> dict[Sample, Tensor]:
        """Run all that the samples have so far through the model, in one new batch for each length."""
        logits: dict[Sample, Tensor] = {}
        for length, alike in _grouped(samples, _length).items():
            twins = list(_grouped(alike, (lambda s: _ids(s).tobytes()) if self.shares_prefill else id).values())
            forward = partial(self._next_logits, np.stack([_ids(same[0]) for same in twins]))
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

    def _step(self, batch: _Batch) -> dict[Sample, Tensor]:
        tokens = np.array([[0 if sample is None else sample.tokens[-1]] for sample in batch.rows])
        lengths = [_length(sample) for sample in batch.samples]
        is_padded = self._traits.holds_keys and min(lengths) < max(lengths)
        padding = self._padding(lengths, max(lengths)) if is_padded else {}
        forward = partial(self._next_logits, tokens, batch.cache, **padding)
        (last, batch.cache), experts = self._with_experts(want_experts(batch.samples), forward)
        note_last_experts(batch.rows, experts)
        return {sample: row for sample, row in zip(batch.rows, last, strict=True) if sample is not None}

    def _regroup(self) -> None:
        """Drop the rows of the samples that have left, and join the rows that can go through the model together."""

        def kind(sample: Sample) -> Hashable:
            return self._rope.frequencies_at(_length(sample)) if self._traits.pads else _length(sample)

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

    def _padding(self, lengths: Sequence[int], width: int) -> dict[str, Tensor]:
        """Return the arguments of a step whose rows have these lengths, the new token included."""
        ends = torch.tensor(lengths, device=self.shape.device)[:, None]
        mask = (torch.arange(width, device=ends.device) >= width - ends).long()
        return {"attention_mask": mask} | ({"position_ids": ends - 1} if self._takes_positions else {})

    def _next_logits(self, ids: np.ndarray, cache: Any = None, **padding: Tensor) -> tuple[Tensor, Any]:
        """Feed [rows, tokens] to the model. Return the logits after each row, and the cache."""
        name = self._traits.name
        if name is None:
            return self._forward(ids, use_cache=False).logits[:, -1], None
        output = self._forward(ids, **({} if cache is None else {name: cache}), **padding)
        return output.logits[:, -1], output[name]

    def _forward(self, ids: np.ndarray, use_cache: bool = True, **arguments: Any) -> Any:
        if self.model._supports_logits_to_keep():
            arguments["logits_to_keep"] = 1
        with self._rope.afresh():
            return self.model(input_ids=torch.tensor(ids, device=self.shape.device), use_cache=use_cache, **arguments)

    @cached_property
    def _traits(self) -> _CacheTraits:
        """Find out what can be done with the model's cache. This waits for the first step, when there are weights."""
        prompt, token = np.array([_PROBE_TOKENS[:-1]]), np.array([_PROBE_TOKENS[-1:]])
        output = self._forward(prompt)
        name = next((name for name in _CACHE_NAMES if name in output), None)
        if name is None or not can_move_rows(cache := output[name]):
            return _CacheTraits(name)
        if not holds_keys(cache):
            return _CacheTraits(name, moves_rows=True, holds_keys=False, pads=True)
        # A chunk's bounds show only at length. A model that counts its positions in its own way shows that at once.
        if getattr(self.model.config.get_text_config(), "attention_chunk_size", None):
            return _CacheTraits(name, moves_rows=True)
        width = len(_PROBE_TOKENS) + _PROBE_PADDING
        (padded,) = rearranged([[Rows(deepcopy(cache), [0])]], [width - 1], self.shape.device)
        want = self._forward(token, **{name: cache}).logits.float()
        got = self._forward(token, **{name: padded}, **self._padding([len(_PROBE_TOKENS)], width)).logits.float()
        tolerance = max(1e-5, torch.finfo(self.shape.dtype).eps)
        return _CacheTraits(name, moves_rows=True, pads=bool((got - want).norm() <= tolerance * want.norm()))


def _length(sample: Sample) -> int:
    return len(sample.request.prompt_ids) + len(sample.tokens)


def _ids(sample: Sample) -> np.ndarray:
    return np.concatenate([sample.request.prompt_ids, sample.tokens]).astype(np.int64)


def _grouped(items: Iterable[Item], key: Callable[[Item], Any]) -> dict[Any, list[Item]]:
    groups: dict[Any, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
