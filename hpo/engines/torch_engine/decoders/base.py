"""What the batcher asks of a decoder."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from hpo.engines.sample import Sample
from hpo.engines.torch_engine.kv_cache import KVShape
from hpo.models.routing import recording

Output = TypeVar("Output")


def context_key(sample: Sample) -> bytes:
    """Return a key that is equal for the samples that can share a prefill. Only some prefills note their experts."""
    return sample.context_key + b"+" if sample.request.wants_experts else sample.context_key


class Decoder(ABC):
    def __init__(self, model: Any, budget_bytes: int) -> None:
        self.model = model
        self.shape = KVShape.of(model)
        self.budget_bytes = budget_bytes

    @property
    @abstractmethod
    def samples(self) -> list[Sample]:
        """Return the running samples, in the order of `advance`'s rows."""

    @property
    def shares_prefill(self) -> bool:
        """Return whether samples that start together on one context have it computed once."""
        return True

    @abstractmethod
    def footprint(self, samples: Sequence[Sample]) -> int:
        """Return how many bytes of cache these samples need, if all run to their length limits together."""

    def admit(self, sample: Sample, admitted: Sequence[Sample]) -> bool:
        """Return whether the sample may start, beside the running ones and those that start with it."""
        return self.footprint([*self.samples, *admitted, sample]) <= self.budget_bytes

    def make_room(self) -> list[Sample]:
        """Prepare for `advance`. Return the samples that had to leave, and must start again from their tokens."""
        return []

    def forget(self) -> None:  # noqa: B027
        """Forget all that is kept for reuse. No sample is running."""

    @abstractmethod
    def start(self, samples: Sequence[Sample]) -> Tensor:
        """Add the admitted samples to the running ones. Returns the logits of their first tokens."""

    @abstractmethod
    def advance(self) -> Tensor:
        """Feed each running sample its last token. Returns the logits of its next."""

    def keep_for_next_turn(self, sample: Sample) -> None:  # noqa: B027
        """Save a finished sample's cache for its episode's next turn. This comes before `remove`."""

    @abstractmethod
    def remove(self, samples: Collection[Sample], keep_context: bytes | None = None) -> None:
        """Forget running samples. `keep_context` is the context of the next sample to start."""

    @abstractmethod
    def free_memory(self) -> None:
        """Give up the room that is reserved. No sample is running."""

    def _with_experts(self, wanted: bool, forward: Callable[[], Output]) -> tuple[Output, np.ndarray | None]:
        """Run one forward pass. Return its output and, if they are wanted, the experts of its flattened tokens."""
        if not wanted:
            return forward(), None
        with recording(self.model) as routing:
            output = forward()
        return output, routing.experts().cpu().numpy()


def want_experts(samples: Sequence[Sample]) -> bool:
    return any(sample.request.wants_experts for sample in samples)


def note_last_experts(rows: Sequence[Sample | None], experts: np.ndarray | None) -> None:
    """Give each sample the experts of its last token, from a decoding step that had these rows."""
    if experts is not None:
        for row, sample in enumerate(rows):
            if sample is not None and sample.request.wants_experts:
                sample.note_experts(len(sample.request.prompt_ids) + len(sample.tokens) - 1, experts[row : row + 1])
