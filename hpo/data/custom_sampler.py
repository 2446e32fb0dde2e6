"""Drawing prompts in the order that a class of the user's gives, which may follow the rewards as a curriculum."""

import json
import logging
import operator
from collections.abc import Iterator, Sequence
from typing import Any

from hpo.config.schema import DataConfig
from hpo.data.readers import Record, plain_values
from hpo.data.sampler import Draw, PromptSampler
from hpo.errors import CheckpointError, ConfigError, as_config_error
from hpo.plugins import import_object
from hpo.protocol import DataProto
from hpo.seeding import seed_global_generators

logger = logging.getLogger(__name__)

_END = object()


class CustomSampler(PromptSampler):
    """An epoch is one pass over the class's iterator, which is asked for each row only when that row is needed."""

    def __init__(self, records: Sequence[Record], config: DataConfig, epochs: int, seed: int) -> None:
        self._name = str(config.sampler.class_name)
        sampler_class = import_object(str(config.sampler.class_path), self._name)
        with as_config_error(f"Building {self._name} (data.sampler)"):
            self._own = sampler_class(data_source=[record.fields for record in records], data_config=config)
            length = len(self._own) if hasattr(self._own, "__len__") else len(records)
        super().__init__(length, config.train_batch_size, epochs, False, seed)
        self._rows = len(records)
        self.is_curriculum, self._has_state = hasattr(self._own, "update"), hasattr(self._own, "state_dict")
        if self._has_state and not hasattr(self._own, "load_state_dict"):
            raise ConfigError(f"{self._name} has state_dict, so it needs load_state_dict too.")
        self.state_dict()  # A state that cannot be saved should not wait for the first checkpoint to say so.

    def _enter(self, epoch: int, offset: int) -> None:
        self._epoch, self._offset = epoch, offset
        self._indices: Iterator[Any] | None = None

    def draw(self) -> Draw | None:
        while self._epoch < self._epochs:
            # The class may use the global generators, whose state here must be the same after a resume.
            seed_global_generators(self._seed, "order", self._epoch, self._offset)
            with as_config_error(f"Drawing from {self._name}"):
                self._indices = iter(self._own) if self._indices is None else self._indices
                index = next(self._indices, _END)
                row = None if index is _END else operator.index(index)  # type: ignore[arg-type]
            if row is None:
                self._enter(self._epoch + 1, 0)
            elif not 0 <= row < self._rows:
                raise ConfigError(f"{self._name} gave the row {row}, and the data has the rows 0 to {self._rows - 1}.")
            else:
                self._drawn, self._offset = self._drawn + 1, self._offset + 1
                return Draw(self._drawn - 1, self._epoch, row)
        return None

    def update(self, batch: DataProto) -> None:
        with as_config_error(f"Updating {self._name}"):
            self._own.update(batch=batch)

    def state_dict(self) -> dict[str, Any]:
        if not self._has_state:
            return super().state_dict()
        with as_config_error(f"Saving the state of {self._name} as JSON"):
            own = plain_values(self._own.state_dict())
            if repr(json.loads(json.dumps(own))) != repr(own):
                raise ConfigError(
                    f"The state of {self._name} would change in JSON. Use text for its dictionaries' keys."
                )
        return super().state_dict() | {"own": own}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if self._has_state and "own" not in state:
            raise CheckpointError(f"The checkpoint has no state for {self._name}, so its run had another sampler.")
        if self._has_state:
            with as_config_error(f"Loading the state of {self._name}"):
                self._own.load_state_dict(state["own"])
            return
        if self.is_curriculum:
            logger.warning(f"Warning: {self._name} has no state_dict, so it starts without what it had learnt.")
        self._drawn = 0  # A class without a state gives the same rows again, and so can be wound forward.
        self._enter(0, 0)
        while self._drawn < state["drawn"] and self.draw():
            pass
