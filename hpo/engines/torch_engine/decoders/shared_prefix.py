"""The decoder of the families that have an adapter."""

from collections.abc import Collection, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hpo.attention.interface import hidden_states, packed_attention
from hpo.attention.packing import Segment, joined
from hpo.engines.sample import Sample
from hpo.engines.torch_engine.decode_attention import DecodeAttention
from hpo.engines.torch_engine.decoders.base import Decoder
from hpo.engines.torch_engine.kv_cache import KVRows

_FIRST_WIDTH = 64  # A sample's row first holds this many tokens. It doubles when full, so copies are rare.


class SharedPrefixDecoder(Decoder):
    """This decoder prefills each context once, and holds its keys and values once for all its samples."""

    def __init__(self, model: Any, budget_bytes: int) -> None:
        super().__init__(model, budget_bytes)
        self.contexts, self.own = KVRows(self.shape), KVRows(self.shape)
        self._lengths: dict[bytes, int] = {}
        # Each context's last hidden state gives the first logits of its samples, which may start at different times.
        self._last_states: dict[bytes, Tensor] = {}
        self._spare_tokens = 0  # The running samples leave this much of the budget to earlier turns.

    @property
    def samples(self) -> list[Sample]:
        return self.own.owners

    def footprint(self, samples: Sequence[Sample]) -> int:
        contexts = len({sample.context_key for sample in samples})
        return contexts * max(len(s.context) for s in samples) + len(samples) * max(s.room for s in samples)

    def start(self, samples: Sequence[Sample]) -> Tensor:
        new = {sample.context_key: sample.context for sample in samples if sample.context_key not in self._lengths}
        self._lengths |= {key: len(context) for key, context in new.items()}
        known: dict[bytes, tuple[int, list[Tensor]]] = {}
        for sample in samples:
            length, layers = self.earlier.take(sample.request.episode, sample.context)
            if sample.context_key in new and length > known.get(sample.context_key, (0,))[0]:
                known[sample.context_key] = length, layers
        self._reserve([*self.samples, *samples])
        if new:
            self._prefill(new, known)
        self.own.owners += samples
        return self._head(torch.stack([self._last_states[sample.context_key] for sample in samples]))

    def _reserve(self, samples: Sequence[Sample]) -> None:
        """Size both caches for these samples. Room to spare is kept while the budget allows it."""
        contexts, own, room = self.contexts, self.own, max(sample.room for sample in samples)
        needed = len(self._lengths), max(self._lengths.values()), len(samples), min(room, max(own.width, _FIRST_WIDTH))
        roomy = tuple(map(max, needed, (contexts.rows, contexts.width, own.rows, own.width)))
        sizes = roomy if roomy[0] * roomy[1] + roomy[2] * max(roomy[3], room) <= self.budget_tokens else needed
        self._spare_tokens = self.budget_tokens - sizes[0] * sizes[1] - sizes[2] * max(sizes[3], room)
        self.earlier.shrink_to(self._spare_tokens)
        changes = [(contexts, sizes[0], sizes[1]), (own, sizes[2], sizes[3])]
        for cache, rows, width in sorted(changes, key=lambda c: c[1] * c[2] - c[0].rows * c[0].width):
            cache.resize(rows, width)  # The one that shrinks goes first.

    def _prefill(self, contexts: dict[bytes, np.ndarray], known: dict[bytes, tuple[int, list[Tensor]]]) -> None:
        """Run new contexts through the model. `known` has the length, keys and values of any cached prefix of one."""
        device, lengths = self.shape.device, [len(ids) for ids in contexts.values()]
        own_rows = range(len(self.contexts.owners), len(self.contexts.owners) + len(contexts))
        starts = []
        for row, name in zip(own_rows, contexts, strict=True):
            start, layers = known.pop(name, (0, []))
            for cache, layer in zip(self.contexts.layers, layers, strict=False):
                cache[:, row, :, :start] = layer[:, :, :start]
            starts.append(start)
        rows = joined([np.repeat(own_rows, lengths)], device)
        places = joined([np.arange(length) for length in lengths], device)
        is_new = places >= joined([np.repeat(starts, lengths)], device)
        new_rows, new_places = rows[is_new], places[is_new]
        queries, keys = _end_to_end(np.subtract(lengths, starts).tolist()), _end_to_end(lengths)
        attention = packed_attention(list(map(Segment, queries, keys)), device)

        def store_and_attend(
            query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, layer: int
        ) -> Tensor:
            keys, values = self.contexts.layers[layer]
            keys[new_rows, :, new_places], values[new_rows, :, new_places] = key, value
            if any(starts):
                key, value = keys[rows, :, places], values[rows, :, places]
            return attention(query, key, value, scale, window, layer)

        hidden = hidden_states(self.model, joined([*contexts.values()], device)[is_new], new_places, store_and_attend)
        self.contexts.owners += contexts
        self._last_states.update(zip(contexts, hidden[[span[-1] for span in queries]], strict=True))

    def keep_for_next_turn(self, sample: Sample) -> None:
        before, fed = len(sample.context), sample.own_length - 1  # Its last token never went through the model.
        if sample.request.episode is None or before + fed > self._spare_tokens:
            return
        self.earlier.shrink_to(self._spare_tokens - before - fed)
        context_row, own_row = self.contexts.owners.index(sample.context_key), self.own.owners.index(sample)
        layers = [
            torch.cat([context[:, context_row, :, :before], own[:, own_row, :, :fed]], dim=2)
            for context, own in zip(self.contexts.layers, self.own.layers, strict=True)
        ]
        self.earlier.keep(sample.request.episode, np.append(sample.request.prompt_ids, sample.tokens)[:-1], layers)

    def advance(self) -> Tensor:
        samples, keys = self.samples, self.contexts.owners
        own_lengths = [sample.own_length for sample in samples]
        if max(own_lengths) > self.own.width:
            self.own.resize(self.own.rows, min(2 * self.own.width, max(sample.room for sample in samples)))
        row_of = {key: row for row, key in enumerate(keys)}
        prompt_rows = [row_of[sample.context_key] for sample in samples]
        attention = DecodeAttention(
            self.contexts, self.own, [self._lengths[key] for key in keys], prompt_rows, own_lengths
        )
        last_tokens = torch.tensor([sample.tokens[-1] for sample in samples], device=self.shape.device)
        return self._head(hidden_states(self.model, last_tokens, attention.positions, attention))

    def _head(self, hidden: Tensor) -> Tensor:
        return self.model.get_output_embeddings()(hidden)

    def remove(self, samples: Collection[Sample], keep_context: bytes | None = None) -> None:
        self.own.release(set(samples), max((sample.own_length for sample in self.samples), default=0))
        unused = self._lengths.keys() - {sample.context_key for sample in self.samples} - {keep_context}
        self.contexts.release(unused, max(self._lengths.values(), default=0))
        for key in unused:
            del self._lengths[key], self._last_states[key]

    def free_memory(self) -> None:
        self.contexts.resize(0, 0)
        self.own.resize(0, 0)


def _end_to_end(lengths: Sequence[int]) -> list[range]:
    return [range(*span) for span in pairwise(accumulate(lengths, initial=0))]
