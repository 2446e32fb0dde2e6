"""What the batcher asks of a decoder."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor

from hpo.engines.sample import Sample
from hpo.engines.torch_engine.earlier_turns import EarlierTurns
from hpo.engines.torch_engine.kv_cache import KVShape


class Decoder(ABC):
    def __init__(self, model: Any, budget_bytes: int) -> None:
        self.model = model
        self.shape = KVShape.of(model)
        self.budget_tokens = budget_bytes // self.shape.bytes_per_token
        self.earlier = EarlierTurns()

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
        """Return how many tokens of cache these samples need, if all run to their length limits together."""

    @abstractmethod
    def start(self, samples: Sequence[Sample]) -> Tensor:
        """Add samples to the running ones. Returns the logits of their first tokens."""

    @abstractmethod
    def advance(self) -> Tensor:
        """Feed each running sample its last token. Returns the logits of its next."""

    def keep_for_next_turn(self, sample: Sample) -> None:  # noqa: B027
        """Save a finished sample's keys and values for its episode's next turn. This comes before `remove`."""

    @abstractmethod
    def remove(self, samples: Collection[Sample], keep_context: bytes | None = None) -> None:
        """Forget running samples, and every context that is neither in use nor the one to keep."""

    @abstractmethod
    def free_memory(self) -> None:
        """Give up the room that is reserved. No sample is running."""
