"""The order in which prompts are drawn."""

from typing import Any, NamedTuple

import numpy as np

from hpo.errors import CheckpointError, DataError
from hpo.seeding import derive_seed


class Draw(NamedTuple):
    number: int  # Counts every draw of the run, so the same row gets new noise in each epoch.
    epoch: int
    row: int


class PromptSampler:
    """A sampler of rows. An epoch's order depends only on the seed and the epoch, so its state is three numbers.

    As in verl, the rows that would make a partial last batch sit out that epoch.
    """

    def __init__(self, rows: int, batch_size: int, epochs: int, shuffle: bool, seed: int) -> None:
        if batch_size > rows:
            raise DataError(f"data.train_batch_size={batch_size} is larger than the data set, which has {rows} rows.")
        self._rows, self._epochs, self._shuffle, self._seed = rows, epochs, shuffle, seed
        self.batches_per_epoch = rows // batch_size
        self._epoch_length = self.batches_per_epoch * batch_size
        self._drawn = 0
        self._enter(epoch=0, offset=0)

    def _enter(self, epoch: int, offset: int) -> None:
        self._epoch, self._offset = epoch, offset
        generator = np.random.default_rng(derive_seed(self._seed, "order", epoch))
        self._order = generator.permutation(self._rows) if self._shuffle else np.arange(self._rows)

    def draw(self) -> Draw | None:
        """Return the next draw, or None after the last epoch."""
        if self._offset >= self._epoch_length:
            self._enter(self._epoch + 1, 0)
        if self._epoch >= self._epochs:
            return None
        draw = Draw(self._drawn, self._epoch, int(self._order[self._offset]))
        self._drawn += 1
        self._offset += 1
        return draw

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self._rows, "drawn": self._drawn, "epoch": self._epoch, "offset": self._offset}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["rows"] != self._rows:
            raise CheckpointError(
                f"The checkpoint was trained on {state['rows']} rows, and the data now has {self._rows}. "
                "Restore the data, or start a new run from an exported model."
            )
        self._drawn = state["drawn"]
        self._enter(state["epoch"], state["offset"])
