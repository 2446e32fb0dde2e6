"""Continuous batching: a sample joins when there is room for it, and leaves when it is done."""

from collections import deque
from collections.abc import Collection, Iterable

import torch

from hpo.engines.sample import Decode, Sample
from hpo.engines.torch_engine.decoders.base import Decoder, context_key
from hpo.engines.torch_engine.sampling import choose_tokens


class Batcher:
    """The torch engine's scheduler. Its behaviour depends only on the order of calls, never on timing."""

    def __init__(
        self, decoder: Decoder, decode: Decode, max_samples: int, max_prefill_tokens: int, keeps_turns: bool
    ) -> None:
        self.decoder = decoder
        self._keeps_turns = keeps_turns
        self._decode = decode
        self._max_samples = max_samples
        self._max_prefill_tokens = max_prefill_tokens
        # Grouped by context, so that samples with the same context start back to back while its prefill is still held.
        self._waiting: dict[bytes, deque[Sample]] = {}

    def add(self, samples: Iterable[Sample]) -> None:
        for sample in samples:
            self._waiting.setdefault(context_key(sample), deque()).append(sample)

    @torch.inference_mode()
    def step(self, version: int) -> list[Sample]:
        """Sample one token for the samples that can start now, or else for the running ones. Return those that end."""
        if not (admitted := self._admit()):
            self._requeue(self.decoder.make_room())
            admitted = [] if self.decoder.samples else self._admit()
        logits = self.decoder.start(admitted) if admitted else self.decoder.advance()
        batch = admitted or self.decoder.samples
        for sample, token, log_prob in zip(batch, *choose_tokens(logits, batch), strict=True):
            sample.append(token, log_prob, version, self._decode)
        finished = [sample for sample in batch if sample.stop_reason]
        for sample in finished:
            if self._keeps_turns and sample.request.may_go_on:
                self.decoder.keep_for_next_turn(sample)
        if finished:
            self.decoder.remove(finished, self._next_context())
        return finished

    @torch.inference_mode()
    def drop(self, samples: Collection[Sample]) -> None:
        waiting = self._take_waiting()
        self.add(sample for sample in waiting if sample not in samples)
        self.decoder.remove([sample for sample in self.decoder.samples if sample in samples], self._next_context())

    @torch.inference_mode()
    def forget_cache(self, free_memory: bool = False) -> None:
        """Send the running samples back to the head of the queue, to be prefilled with the tokens that they have."""
        running = list(self.decoder.samples)
        self.decoder.remove(running)
        self.decoder.forget()
        self._requeue(running)
        if free_memory:
            self.decoder.free_memory()

    def _requeue(self, samples: list[Sample]) -> None:
        if samples:
            for sample in samples:
                sample.rebase()
            self.add([*samples, *self._take_waiting()])

    def _admit(self) -> list[Sample]:
        admitted: list[Sample] = []
        prefills: set[bytes | Sample] = set()
        prefilled = 0
        while (key := self._next_context()) is not None:
            sample = self._waiting[key][0]
            if (own := key if self.decoder.shares_prefill else sample) not in prefills:
                prefills.add(own)
                prefilled += len(sample.context)
            if len(self.decoder.samples) + len(admitted) >= self._max_samples:
                break
            if (len(prefills) > 1 and prefilled > self._max_prefill_tokens) or not self.decoder.admit(sample, admitted):
                break
            admitted.append(self._waiting[key].popleft())
            if not self._waiting[key]:
                del self._waiting[key]
        return admitted

    def _next_context(self) -> bytes | None:
        return next(iter(self._waiting), None)

    def _take_waiting(self) -> list[Sample]:
        waiting, self._waiting = self._waiting, {}
        return [sample for queue in waiting.values() for sample in queue]
