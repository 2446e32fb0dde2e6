"""The decoder of the families that have an adapter."""

from collections.abc import Collection, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hpo.attention.interface import hidden_states, packed_attention
from hpo.attention.packing import Segment, joined
from hpo.engines.sample import Sample
from hpo.engines.torch_engine.decode_attention import DecodeAttention
from hpo.engines.torch_engine.decoders.base import Decoder, context_key, note_last_experts, want_experts
from hpo.engines.torch_engine.earlier_turns import Turn
from hpo.engines.torch_engine.kv_cache import KVRows
from hpo.engines.torch_engine.recurrent_state import DecodeRecurrence, PrefillRecurrence, StateRows
from hpo.errors import ConfigError
from hpo.models.chunked_head import LogitTransform

_FIRST_WIDTH = 64  # A sample's row first holds this many tokens. It doubles when full, so copies are rare.


class SharedPrefixDecoder(Decoder):
    """This decoder prefills each context once, and holds its keys and values once for all its samples.

    A recurrent state cannot be shared like that, so each sample starts from a copy of its context's.
    """

    def __init__(self, model: Any, budget_bytes: int) -> None:
        super().__init__(model, budget_bytes)
        self.contexts, self.own = KVRows(self.shape), KVRows(self.shape)
        self.context_states, self.own_states = StateRows(), StateRows()
        self._transform = LogitTransform.of(model)
        self._lengths: dict[bytes, int] = {}
        # Each context's last hidden state gives the first logits of its samples, which may start at different times.
        self._last_states: dict[bytes, Tensor] = {}
        self._experts: dict[bytes, np.ndarray | None] = {}  # Only the contexts whose samples want them are here.
        self._spare_bytes = 0  # The running samples leave this much of the budget to earlier turns.

    @property
    def samples(self) -> list[Sample]:
        return self.own.owners

    def footprint(self, samples: Sequence[Sample]) -> int:
        contexts, longest = len(set(map(context_key, samples))), max(len(sample.context) for sample in samples)
        return self._bytes_of(contexts, longest, len(samples), max(sample.room for sample in samples))

    def _bytes_of(self, contexts: int, longest: int, samples: int, room: int) -> int:
        return self.shape.bytes_of(contexts, longest) + self.shape.bytes_of(samples, room)

    def start(self, samples: Sequence[Sample]) -> Tensor:
        keys = list(map(context_key, samples))
        new = {key: sample.context for key, sample in zip(keys, samples, strict=True) if key not in self._lengths}
        self._lengths |= {key: len(context) for key, context in new.items()}
        self._experts |= {
            key: None for key, s in zip(keys, samples, strict=True) if key in new and s.request.wants_experts
        }
        known = self._take_earlier_turns(samples, new)
        self._reserve([*self.samples, *samples])
        if new:
            self._prefill(new, known)
        self.own_states.copy_from(self.context_states, self._context_rows(samples), len(self.samples))
        self.own.owners += samples
        for key, sample in zip(keys, samples, strict=True):
            if (experts := self._experts.get(key)) is not None:
                sample.note_experts(0, experts)
        return self._head(torch.stack([self._last_states[key] for key in keys]))

    def _take_earlier_turns(self, samples: Sequence[Sample], new: Collection[bytes]) -> dict[bytes, tuple[int, Turn]]:
        """Return the earlier turn that covers most of each new context, and the number of tokens that it covers."""
        known: dict[bytes, tuple[int, Turn]] = {}
        for sample in samples:
            key, turn = context_key(sample), self.earlier.take(sample.request.episode)
            if turn is None or key not in new or (sample.request.wants_experts and turn.experts is None):
                continue
            if (length := turn.covers(sample.context)) > known.get(key, (0,))[0]:
                known[key] = length, turn
        return known

    def _reserve(self, samples: Sequence[Sample]) -> None:
        """Size both caches for these samples. Room to spare is kept while the budget allows it."""
        contexts, own, room = self.contexts, self.own, max(sample.room for sample in samples)
        needed = len(self._lengths), max(self._lengths.values()), len(samples), min(room, max(own.width, _FIRST_WIDTH))
        roomy = tuple(map(max, needed, (contexts.rows, contexts.width, own.rows, own.width)))

        def left_by(sizes: Sequence[int]) -> int:
            return self.budget_bytes - self._bytes_of(sizes[0], sizes[1], sizes[2], max(sizes[3], room))

        sizes = roomy if left_by(roomy) >= 0 else needed
        self._spare_bytes = left_by(sizes)
        self.earlier.shrink_to(self._spare_bytes)
        changes = [(contexts, self.context_states, sizes[0], sizes[1]), (own, self.own_states, sizes[2], sizes[3])]
        size = self.shape.bytes_of
        for cache, states, rows, width in sorted(changes, key=lambda c: size(c[2], c[3]) - size(c[0].rows, c[0].width)):
            cache.resize(rows, width)  # The one that shrinks goes first.
            states.resize(rows)

    def _prefill(self, contexts: dict[bytes, np.ndarray], known: dict[bytes, tuple[int, Turn]]) -> None:
        """Run new contexts through the model. `known` has the earlier turn that starts one, and how much it covers."""
        device, lengths = self.shape.device, [len(ids) for ids in contexts.values()]
        own_rows = range(len(self.contexts.owners), len(self.contexts.owners) + len(contexts))
        state_rows = slice(own_rows.start, own_rows.stop)
        self.context_states.clear(state_rows)
        starts = [
            self._restore(name, row, *known.pop(name)) if name in known else 0
            for row, name in zip(own_rows, contexts, strict=True)
        ]
        rows = joined([np.repeat(own_rows, lengths)], device)
        places = joined([np.arange(length) for length in lengths], device)
        is_new = places >= joined([np.repeat(starts, lengths)], device)
        new_rows, new_places = rows[is_new], places[is_new]
        new_lengths = np.subtract(lengths, starts).tolist()
        queries, keys = _end_to_end(new_lengths), _end_to_end(lengths)
        attention = packed_attention(list(map(Segment, queries, keys)), device)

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
            self.contexts.write(layer, new_rows, new_places, key, value)
            if any(starts):
                key, value = (part[rows, :, places] for part in self.contexts.read(layer))
            return attention(query, key, value, scale, window, layer, softcap, sinks)

        ids = joined([*contexts.values()], device)[is_new]
        recurrence = PrefillRecurrence(self.context_states, state_rows, new_lengths, device)
        forward = partial(hidden_states, self.model, ids, new_places, store_and_attend, recurrence)
        hidden, experts = self._with_experts(not self._experts.keys().isdisjoint(contexts), forward)
        self.contexts.owners += contexts
        self._last_states.update(zip(contexts, hidden[[span[-1] for span in queries]], strict=True))
        for name, span in zip(contexts, queries, strict=True):
            if experts is not None and name in self._experts:
                before, new = self._experts[name], experts[span.start : span.stop]
                self._experts[name] = new if before is None else np.concatenate([before, new])

    def _restore(self, name: bytes, row: int, length: int, turn: Turn) -> int:
        """Start a context's row with the first `length` tokens of an earlier turn, and return that length."""
        for cache, layer in zip(self.contexts.layers, turn.layers, strict=True):
            cache[:, row, :, :length] = layer[:, :, :length]
        self.context_states.write(row, turn.states)
        if turn.experts is not None and name in self._experts:
            self._experts[name] = turn.experts[:length]
        return length

    def _check_heads(self, layer: int, key: Tensor, value: Tensor) -> None:
        stated, (_, count, key_size), value_size = self.shape.layers[layer], key.shape, value.shape[2]
        if stated is None or (stated.keys, stated.key_size, stated.value_size) != (count, key_size, value_size):
            raise ConfigError(
                f"Layer {layer} has {count} key heads of size {key_size} and values of size {value_size}, but heads() "
                f"of the {self.model.config.model_type} family's adapter returns {stated}."
            )

    def keep_for_next_turn(self, sample: Sample) -> None:
        before, fed = len(sample.context), sample.own_length - 1  # Its last token never went through the model.
        if sample.request.episode is None or (size := self.shape.bytes_of(1, before + fed)) > self._spare_bytes:
            return
        self.earlier.shrink_to(self._spare_bytes - size)
        context_row, own_row = self.contexts.owners.index(context_key(sample)), self.own.owners.index(sample)
        layers = [
            torch.cat([context[:, context_row, :, :before], own[:, own_row, :, :fed]], dim=2)
            for context, own in zip(self.contexts.layers, self.own.layers, strict=True)
        ]
        ids = np.append(sample.request.prompt_ids, sample.tokens)[:-1]
        self.earlier.keep(sample.request.episode, Turn(ids, layers, self.own_states.read(own_row), sample.experts()))

    def advance(self) -> Tensor:
        samples = self.samples
        own_lengths = [sample.own_length for sample in samples]
        if max(own_lengths) > self.own.width:
            self.own.resize(self.own.rows, min(2 * self.own.width, max(sample.room for sample in samples)))
        prompt_lengths = [self._lengths[key] for key in self.contexts.owners]
        attention = DecodeAttention(self.contexts, self.own, prompt_lengths, self._context_rows(samples), own_lengths)
        recurrence = DecodeRecurrence(self.own_states, slice(len(samples)))
        last_tokens = torch.tensor([sample.tokens[-1] for sample in samples], device=self.shape.device)
        forward = partial(hidden_states, self.model, last_tokens, attention.positions, attention, recurrence)
        hidden, experts = self._with_experts(want_experts(samples), forward)
        note_last_experts(samples, experts)
        return self._head(hidden)

    def _context_rows(self, samples: Sequence[Sample]) -> list[int]:
        row_of = {key: row for row, key in enumerate(self.contexts.owners)}
        return [row_of[context_key(sample)] for sample in samples]

    def _head(self, hidden: Tensor) -> Tensor:
        return self._transform.apply_(self.model.get_output_embeddings()(hidden).float())

    def remove(self, samples: Collection[Sample], keep_context: bytes | None = None) -> None:
        longest = max((sample.own_length for sample in self.samples), default=0)
        self.own_states.move(self.own.release(set(samples), longest))
        unused = self._lengths.keys() - set(map(context_key, self.samples)) - {keep_context}
        self.context_states.move(self.contexts.release(unused, max(self._lengths.values(), default=0)))
        for key in unused:
            del self._lengths[key], self._last_states[key]
            self._experts.pop(key, None)

    def free_memory(self) -> None:
        for cache, states in ((self.contexts, self.context_states), (self.own, self.own_states)):
            cache.resize(0, 0)
            states.resize(0)


def _end_to_end(lengths: Sequence[int]) -> list[range]:
    return [range(*span) for span in pairwise(accumulate(lengths, initial=0))]
