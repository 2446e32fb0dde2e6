"""The keys and values that an episode has left behind, for its next turn to start from."""

import numpy as np
from torch import Tensor


class EarlierTurns:
    """Nobody says when an episode is over, so the oldest go when their room is needed."""

    def __init__(self) -> None:
        self._kept: dict[str, tuple[np.ndarray, list[Tensor]]] = {}
        self.tokens = 0

    def keep(self, episode: str, ids: np.ndarray, layers: list[Tensor]) -> None:
        """Each layer is [2, heads, len(ids), head size]."""
        self._forget(episode)
        self._kept[episode] = ids, layers
        self.tokens += len(ids)

    def take(self, episode: str | None, context: np.ndarray) -> tuple[int, list[Tensor]]:
        """How many of the context's first tokens the layers hold. Never its last, whose logits are needed."""
        if episode is None or episode not in self._kept:
            return 0, []
        ids, layers = self._kept[episode]
        self._forget(episode)
        most = min(len(ids), len(context) - 1)
        return int(np.append(ids[:most] != context[:most], True).argmax()), layers

    def shrink_to(self, tokens: int) -> None:
        while self._kept and self.tokens > tokens:
            self._forget(next(iter(self._kept)))

    def _forget(self, episode: str) -> None:
        if episode in self._kept:
            self.tokens -= len(self._kept.pop(episode)[0])
