"""The shapes in which an advantage estimator sees a batch's flat tensors."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hpo.batch.batch import joined
from hpo.batch.episodes import Episodes
from hpo.protocol import object_column, pad_rows


class Padded:
    """The view that verl gives: one line for each episode, padded to the longest."""

    def __init__(self, episodes: Episodes) -> None:
        self.episodes = episodes
        self._places: Tensor | None = None
        self._lengths = episodes.lengths

    def leave_gaps(self) -> None:
        """Put masked places between an episode's rows, where its observations were."""
        self._places, self._lengths = self.episodes.with_gaps()

    def of(self, flat: Tensor) -> Tensor:
        return pad_rows(self._add_gaps(flat).split(self._lengths.tolist()))

    def flat(self, seen: Tensor, seen_mask: Tensor) -> Tensor:
        return self._remove_gaps(seen[torch.arange(seen.shape[1]) < self._lengths[:, None]]).float()

    def of_rows(self, rows: np.ndarray) -> Tensor:
        """Return the view of a per-token column."""
        return self.of(torch.from_numpy(joined(rows)))

    def to_rows(self, seen: Tensor, seen_mask: Tensor, masks: np.ndarray) -> np.ndarray:
        """Return an estimator's result as a per-token column, with 0 where `masks` is false."""
        return self.episodes.to_rows(torch.where(torch.from_numpy(joined(masks)), self.flat(seen, seen_mask), 0))

    def _add_gaps(self, flat: Tensor) -> Tensor:
        if self._places is None:
            return flat
        return flat.new_zeros(int(self._lengths.sum())).index_copy_(0, self._places, flat)

    def _remove_gaps(self, line: Tensor) -> Tensor:
        return line if self._places is None else line[self._places]


class OneLine(Padded):
    """A view with all episodes end to end in a single line."""

    def of(self, flat: Tensor) -> Tensor:
        return self._add_gaps(flat)[None]

    def flat(self, seen: Tensor, seen_mask: Tensor) -> Tensor:
        return self._remove_gaps(seen[0]).float()

    def episode_ends(self) -> Tensor:
        ends = self._lengths.cumsum(0)
        return torch.zeros(1, int(ends[-1]), dtype=torch.bool).index_fill_(1, ends - 1, True)


class Totals(Padded):
    """A view with a single column, which holds each episode's sum."""

    def of(self, flat: Tensor) -> Tensor:
        return self.episodes.sums(flat)[:, None]

    def flat(self, seen: Tensor, seen_mask: Tensor) -> Tensor:
        return self.episodes.spread((seen / seen_mask.clamp(min=1))[:, 0].float())

    def of_rows(self, rows: np.ndarray) -> Tensor:
        return self.episodes.totals(rows)[:, None]

    def to_rows(self, seen: Tensor, seen_mask: Tensor, masks: np.ndarray) -> np.ndarray:
        values = self.episodes.of_rows((seen / seen_mask.clamp(min=1))[:, 0].float().detach().numpy())
        return object_column(
            np.broadcast_to(value, len(mask)) if mask.all() else np.where(mask, value, np.float32(0))
            for mask, value in zip(masks, values, strict=True)
        )


def view_for(estimator: Callable[..., Any], episodes: Episodes) -> Padded:
    """Return the smallest view that the estimator can take."""
    if hasattr(estimator, "__wrapped__"):  # A plug-in that wraps a built-in one inherits its marks and its signature.
        return Padded(episodes)
    if getattr(estimator, "needs_only_totals", False):
        return Totals(episodes)
    return (OneLine if "episode_ends" in inspect.signature(estimator).parameters else Padded)(episodes)
