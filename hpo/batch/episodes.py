"""A batch seen by episodes, since statistics and discounting run over those and not over rows."""

import numpy as np
import torch
from torch import Tensor

from hpo.batch.batch import Batch, joined
from hpo.protocol import DataProto, object_column


class Episodes:
    """Converts between per-token columns and flat tensors, which hold the tokens of all episodes end to end."""

    def __init__(self, batch: DataProto) -> None:
        self._batch = Batch.of(batch)
        self._first_rows = np.flatnonzero(np.diff(self._batch.episode, prepend=-1))
        self._row_lengths = [len(response) for response in self._batch.response_ids]
        self.lengths = torch.from_numpy(np.add.reduceat(self._row_lengths, self._first_rows))

    def with_gaps(self) -> tuple[Tensor, Tensor]:
        """Return each flat token's place and each episode's length, if observations between rows take up room too.

        A gap has at least one place, so that two rows never read as one turn.
        """
        gaps = self._batch.observed_before.clip(min=1)
        gaps[self._first_rows] = 0
        places = np.arange(sum(self._row_lengths)) + gaps.cumsum().repeat(self._row_lengths)
        return torch.from_numpy(places), self.lengths + torch.from_numpy(np.add.reduceat(gaps, self._first_rows))

    def first(self, column: str) -> np.ndarray:
        """Return a per-row column's value at each episode's first row."""
        return self._batch.column(column)[self._first_rows]

    def flat(self, column: str) -> Tensor:
        return torch.from_numpy(joined(self._batch.column(column)))

    def sums(self, flat: Tensor) -> Tensor:
        """Return each episode's sum, in float64."""
        return torch.stack([own.sum(dtype=torch.float64) for own in flat.split(self.lengths.tolist())])

    def totals(self, rows: np.ndarray) -> Tensor:
        """Return each episode's sum of a per-token column, in float64."""
        sums = [np.count_nonzero(row) if row.dtype == np.bool_ else row.sum(dtype=np.float64) for row in rows]
        return torch.from_numpy(np.add.reduceat(np.array(sums, np.float64), self._first_rows))

    def of_rows(self, of_episodes: np.ndarray) -> np.ndarray:
        """Return an array in which every row has its episode's value."""
        return of_episodes.repeat(np.diff(self._first_rows, append=len(self._row_lengths)))

    def spread(self, of_episodes: Tensor) -> Tensor:
        """Return a flat tensor in which every token has its episode's value."""
        return torch.from_numpy(of_episodes.detach().numpy().repeat(self.lengths.numpy()))

    def to_rows(self, flat: Tensor) -> np.ndarray:
        return object_column(row.numpy() for row in flat.detach().split(self._row_lengths))
