"""The decoder of the families that have an adapter."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hpo.attention.interface import hidden_states, packed_attention
from hpo.attention.packing import Segment, joined
from hpo.engines.sample import Sample
from hpo.engines.torch_engine.decode_attention import PagedAttention
from hpo.engines.torch_engine.decoders.base import Decoder, context_key, note_last_experts, want_experts
from hpo.engines.torch_engine.kv_cache import KVPages
from hpo.engines.torch_engine.page_tree import PageTree, Path, Snapshot
from hpo.engines.torch_engine.prefill_images import Prefill, PrefillImages
from hpo.engines.torch_engine.recurrent_state import DecodeRecurrence, PrefillRecurrence, StateRows
from hpo.errors import ConfigError
from hpo.models.chunked_head import LogitTransform
from hpo.models.image_encoder import ImageEncoder
from hpo.plan.budgets import PAGE_TOKENS
from hpo.recurrent.sequences import upload


@dataclass
class _Context:
    """A context on which samples are about to start."""

    first: Sample
    known: int  # How many of its tokens need no prefill.
    snapshot: Snapshot | None  # From after those tokens. The prefill replaces it with one from after all.


class SharedPrefixDecoder(Decoder):
    """This decoder prefills only what the cache lacks, and holds once the keys and values that samples have in common.

    A sample takes pages as it grows. A recurrent state cannot be shared, so each sample has a copy of its context's.
    """

    def __init__(
        self,
        model: Any,
        budget_bytes: int,
        max_samples: int = 256,
        reuses_prefixes: bool = True,
        images: ImageEncoder | None = None,
    ) -> None:
        super().__init__(model, budget_bytes)
        self._images = PrefillImages(images) if images else None
        self._shifts: dict[Sample, int] = {}  # With M-RoPE, a picture takes fewer positions than it has tokens.
        self._reuses_prefixes, self._transform = reuses_prefixes, LogitTransform.of(model)
        # Recurrent states get up to half of the budget. Up to half of that is for running samples.
        state_bytes = self.shape.state_bytes
        states = min(max(budget_bytes // 2 // state_bytes, 2), 4 * max_samples) if state_bytes else 0
        self._most_samples = min(states // 2, max_samples) if states else max_samples
        self._state_budget, self._page_bytes = states * state_bytes, PAGE_TOKENS * self.shape.bytes_per_token
        most_pages = (budget_bytes - self._state_budget) // max(self._page_bytes, 1)
        self.tree = PageTree(PAGE_TOKENS, most_pages, max(states - self._most_samples, 0))
        self.pages, self.states = KVPages(self.shape, PAGE_TOKENS), StateRows()
        self._samples: list[Sample] = []  # In the order of their states' rows.
        self._paths: dict[Sample, Path] = {}  # In the order in which the samples were admitted.
        self._starting: dict[bytes, _Context] = {}

    @property
    def samples(self) -> list[Sample]:
        return self._samples

    def footprint(self, samples: Sequence[Sample]) -> int:
        pages = sum(-(-(len(sample.context) + sample.room) // self.tree.page_tokens) for sample in samples)
        return pages * self._page_bytes + self._state_budget

    def admit(self, sample: Sample, admitted: Sequence[Sample]) -> bool:
        """Take pages for the sample's context, if that leaves one more for each sample to grow into."""
        key, ids, others = context_key(sample), sample.context, len(self._paths)
        if key in self._starting:
            path = self._paths[self._starting[key].first].copy()
        else:
            namespace = sample.request.wants_experts if self._reuses_prefixes else key
            path = self.tree.match(ids, namespace, needs_states=self.shape.state_bytes > 0)
        spare = self.tree.spare_pages(path, len(ids) - path.length)
        if others and (spare <= others or others >= self._most_samples):
            return False
        if spare < 0:  # What it would reuse lies in pages that are partly filled, and only full ones fit.
            self.forget()
            path = Path(path.namespace, [], 0)
        self._starting.setdefault(key, _Context(sample, path.length, path.snapshot))
        self._paths[sample] = path
        self.tree.hold(path)
        self.tree.drop_turn(sample.request.episode)
        return self.tree.extend(path, ids[path.length :])

    def start(self, samples: Sequence[Sample]) -> Tensor:
        contexts, self._starting = self._starting, {}
        new = [context for context in contexts.values() if context.known < len(context.first.context)]
        first_row, prefilled = len(self._samples), dict.fromkeys(context.first for context in new)
        self._samples += [*prefilled, *(sample for sample in samples if sample not in prefilled)]
        self.pages.resize(self.tree.capacity)
        self.states.resize(max(len(self._samples), self.states.rows))
        if new:
            self._prefill(new, slice(first_row, first_row + len(new)))
        hidden = {}
        for row, sample in enumerate(self._samples[first_row:], first_row):
            snapshot = contexts[context_key(sample)].snapshot
            assert snapshot is not None and snapshot.hidden is not None
            hidden[sample] = snapshot.hidden
            if self._images and sample.request.images and (shift := self._images.position_shift(sample)):
                self._shifts[sample] = shift
            if sample not in prefilled:
                self.states.write(row, snapshot.states)
            if snapshot.experts is not None:
                sample.note_experts(0, snapshot.experts)
        return self._head(torch.stack([hidden[sample] for sample in samples]))

    def _prefill(self, contexts: Sequence[_Context], rows: slice) -> None:
        """Run the contexts' new tokens through the model. One may read pages that another fills in this same pass."""
        device, paths = self.shape.device, [self._paths[context.first] for context in contexts]
        self.states.clear(rows)
        for row, context in enumerate(contexts, rows.start):
            self.states.write(row, context.snapshot.states if context.snapshot else {})
        positions = [np.arange(context.known, path.length) for context, path in zip(contexts, paths, strict=True)]
        every = list(map(self.tree.places, paths))
        new = [places[:, own] for places, own in zip(every, positions, strict=True)]
        (slots, places), (new_slots, new_places) = (upload(np.concatenate(each, 1), device) for each in (every, new))
        queries, keys = _end_to_end([*map(len, positions)]), _end_to_end([path.length for path in paths])
        samples, shown = [context.first for context in contexts], Prefill(np.concatenate(positions))
        if self._images and any(sample.request.images for sample in samples):
            shown = self._images.prefill(samples, [context.known for context in contexts], device)
        attention = packed_attention(list(map(Segment, queries, keys)), device, shown.both_ways)

        def store_and_attend(
            query: Tensor,
            key: Tensor,
            value: Tensor,
            scale: float,
            window: int | None,
            layer: int,
            softcap: float | None = None,
            sinks: Tensor | None = None,
        ) -> Tensor:
            self._check_heads(layer, key, value)
            self.pages.write(layer, new_slots, new_places, key, value)
            if len(new_slots) < len(slots):
                key, value = (part[slots, :, places] for part in self.pages.read(layer))
            return attention(query, key, value, scale, window, layer, softcap, sinks)

        ids = joined([context.first.context[context.known :] for context in contexts], device)
        recurrence = PrefillRecurrence(self.states, rows, [*map(len, positions)], device)
        forward = partial(
            hidden_states,
            self.model,
            ids,
            upload(shown.positions, device),
            store_and_attend,
            recurrence,
            shown.embedded,
        )
        hidden, experts = self._with_experts(want_experts(samples), forward)
        last_hidden = hidden[[span[-1] for span in queries]]
        for number, (context, path, span) in enumerate(zip(contexts, paths, queries, strict=True)):
            own = None
            if experts is not None and context.first.request.wants_experts:
                _store_experts(path, experts[span.start : span.stop])
                own = _stored_experts(path)
            context.snapshot = Snapshot(self.states.read(rows.start + number), last_hidden[number], own)
            self.tree.save(path, context.snapshot)

    def _check_heads(self, layer: int, key: Tensor, value: Tensor) -> None:
        stated, (_, count, key_size), value_size = self.shape.layers[layer], key.shape, value.shape[2]
        if stated is None or (stated.keys, stated.key_size, stated.value_size) != (count, key_size, value_size):
            raise ConfigError(
                f"Layer {layer} has {count} key heads of size {key_size} and values of size {value_size}, but heads() "
                f"of the {self.model.config.model_type} family's adapter returns {stated}."
            )

    def make_room(self) -> list[Sample]:
        """Give each sample's last token a place. When pages run out, the samples that started last leave."""
        left: list[Sample] = []
        for sample in list(self._paths):
            while sample in self._paths and not self.tree.extend(self._paths[sample], sample.tokens[-1:]):
                left.insert(0, next(reversed(self._paths)))
                self._remove(left[:1], keeps_tokens=True)
        if left and not self._paths:  # It fits alone, but only in full pages.
            self.forget()
        return left

    def advance(self) -> Tensor:
        samples, device = self._samples, self.shape.device
        reads, moves = self.tree.arrange([self._paths[sample] for sample in samples])
        self.pages.resize(self.tree.capacity)
        if moves.size:
            self.pages.move(*upload(moves, device))
        attention, recurrence = PagedAttention(self.pages, reads), DecodeRecurrence(self.states, slice(len(samples)))
        last_tokens = upload([sample.tokens[-1] for sample in samples], device)
        positions = attention.positions
        if self._shifts:
            positions = positions + upload([self._shifts.get(sample, 0) for sample in samples], device)
        forward = partial(hidden_states, self.model, last_tokens, positions, attention, recurrence)
        hidden, experts = self._with_experts(want_experts(samples), forward)
        note_last_experts(samples, experts)
        for row, sample in enumerate(samples):
            if experts is not None and sample.request.wants_experts:
                _store_experts(self._paths[sample], experts[row : row + 1])
        return self._head(hidden)

    def _head(self, hidden: Tensor) -> Tensor:
        return self._transform.apply_(self.model.get_output_embeddings()(hidden).float())

    def keep_for_next_turn(self, sample: Sample) -> None:
        if (episode := sample.request.episode) is not None:
            self.tree.keep_turn(episode, path := self._paths[sample])
            if self.shape.state_bytes and path.snapshot is None:
                self.tree.save(path, Snapshot(self.states.read(self._samples.index(sample))))

    def remove(self, samples: Collection[Sample], keep_context: bytes | None = None) -> None:
        self._remove(samples, keeps_tokens=False)
        if not (self._paths or keep_context or self.tree.turns):
            # Otherwise a validation's leftovers would change how the next batch rounds, and a resumed run has none.
            self.tree.clear(keeps_capacity=False)

    def _remove(self, samples: Collection[Sample], keeps_tokens: bool) -> None:
        for sample in samples:
            path = self._paths.pop(sample)
            self._shifts.pop(sample, None)
            self.tree.release(path, path.length if keeps_tokens else len(sample.context))
        rows, staying = self._samples, len(self._paths)
        holes = [row for row in range(staying) if rows[row] not in self._paths]
        movers = [row for row in range(staying, len(rows)) if rows[row] in self._paths]
        self.states.move(moves := list(zip(holes, movers, strict=True)))
        for hole, mover in moves:
            rows[hole] = rows[mover]
        del rows[staying:]

    def forget(self) -> None:
        self.tree.clear()
        if self._images:
            self._images.forget()

    def free_memory(self) -> None:
        self.tree.clear(keeps_capacity=False)
        self.pages.resize(0)
        self.states.resize(0)


def _store_experts(path: Path, experts: np.ndarray) -> None:
    """Keep the experts of a path's last tokens in their pages, for the contexts that will reuse those."""
    for page, places in path.spans(path.length - len(experts)):
        if page.experts is None:
            page.experts = np.empty((len(page.ids), *experts.shape[1:]), experts.dtype)
        experts, page.experts[places] = np.split(experts, [places.start - places.stop])


def _stored_experts(path: Path) -> np.ndarray:
    return np.concatenate([page.experts[places] for page, places in path.spans() if page.experts is not None][::-1])


def _end_to_end(lengths: Sequence[int]) -> list[range]:
    return [range(*span) for span in pairwise(accumulate(lengths, initial=0))]
