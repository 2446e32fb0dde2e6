"""What each episode's last turn left in the cache, kept for its next turn to reuse."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import Tensor

from hpo.engines.torch_engine.recurrent_state import Part


@dataclass(frozen=True, eq=False)
class Turn:
    ids: np.ndarray
    layers: list[Tensor]  # A row of each tensor of a `KVRows`, cut to the ids.
    states: dict[Part, Tensor]  # The recurrent states after the last of the ids.
    experts: np.ndarray | None  # Those of the ids, if the request wanted them.

    @cached_property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.layers, *self.states.values()))

    def covers(self, context: np.ndarray) -> int:
        """Return how many of the context's first tokens need no prefill. The last always does, for its logits."""
        most = min(len(self.ids), len(context) - 1)
        same = int(np.append(self.ids[:most] != context[:most], True).argmax())
        # Keys can be cut anywhere, but a recurrent state cannot be taken back to an earlier token.
        return 0 if self.states and same < len(self.ids) else same


class EarlierTurns:
    """A cache by episode. The engine is not told when an episode ends, so the oldest is evicted to make room."""

    def __init__(self) -> None:
        self._kept: dict[str | None, Turn] = {}
        self.tokens, self.nbytes = 0, 0

    def keep(self, episode: str, turn: Turn) -> None:
        self.take(episode)
        self._kept[episode] = turn
        self.tokens += len(turn.ids)
        self.nbytes += turn.nbytes

    def take(self, episode: str | None) -> Turn | None:
        """Remove an episode's last turn and return it, if it is still there."""
        if turn := self._kept.pop(episode, None):
            self.tokens -= len(turn.ids)
            self.nbytes -= turn.nbytes
        return turn

    def shrink_to(self, nbytes: int) -> None:
        while self._kept and self.nbytes > nbytes:
            self.take(next(iter(self._kept)))
