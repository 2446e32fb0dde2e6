"""The shapes in which an advantage estimator sees a batch's flat tensors."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hpo.protocol import pad_rows
from hpo.trainer.batch import Episodes


@dataclass
class Padded:
    """verl's way: a line an episode, as wide as the longest."""

    episodes: Episodes

    def of(self, flat: Tensor) -> Tensor:
        return pad_rows(flat.split(self.episodes.lengths.tolist()))

    def flat(self, seen: Tensor, seen_mask: Tensor) -> Tensor:
        return seen[torch.arange(seen.shape[1]) < self.episodes.lengths[:, None]].float()


class OneLine(Padded):
    """All episodes end to end."""

    def of(self, flat: Tensor) -> Tensor:
        return flat[None]

    def flat(self, seen: Tensor, seen_mask: Tensor) -> Tensor:
        return seen[0].float()

    def episode_ends(self) -> Tensor:
        ends = self.episodes.lengths.cumsum(0)
        return torch.zeros(1, int(ends[-1]), dtype=torch.bool).index_fill_(1, ends - 1, True)


class Totals(Padded):
    """One column, of each episode's sum."""

    def of(self, flat: Tensor) -> Tensor:
        return self.episodes.sums(flat)[:, None]

    def flat(self, seen: Tensor, seen_mask: Tensor) -> Tensor:
        return self.episodes.spread((seen / seen_mask.clamp(min=1))[:, 0].float())


def view_for(estimator: Callable[..., Any], episodes: Episodes) -> Padded:
    """The smallest that the estimator can take."""
    if hasattr(estimator, "__wrapped__"):  # A plug-in that wraps a built-in one inherits its marks and its signature.
        return Padded(episodes)
    if getattr(estimator, "needs_only_totals", False):
        return Totals(episodes)
    return OneLine(episodes) if "episode_ends" in inspect.signature(estimator).parameters else Padded(episodes)
