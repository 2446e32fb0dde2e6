"""The training batch, from the collector to the loss."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any, Self, overload

import numpy as np

from hpo.errors import HpoError
from hpo.protocol import DataProto

_BLOCK_TOKENS = 1 << 17  # A few arrays of this length fit in a core's cache.


class MissingColumn(HpoError, AttributeError):
    """Something reads a column that nothing has added to the batch."""


class Column(str):
    """A column of `Batch`. On the class it is the column's name, and on a batch it is the values."""

    @overload
    def __get__(self, batch: None, owner: type) -> Self: ...
    @overload
    def __get__(self, batch: "Batch", owner: type) -> np.ndarray: ...
    def __get__(self, batch: "Batch | None", owner: type) -> Any:
        return self if batch is None else batch.column(self)

    def __set__(self, batch: "Batch", values: np.ndarray) -> None:
        batch.add(self, values)


class Batch(DataProto):
    """A `DataProto` of ragged rows, whose columns have names that a type checker knows.

    A column has one entry for each row. For a per-token column, that entry is an array as long as the row's response.
    An episode may have several rows, which are always adjacent.
    """

    # For each row, from `build_batch`.
    uid = Column("uid")  # The name of its group.
    episode = Column("episode")  # The number of its episode in the batch.
    prompt_ids = Column("prompt_ids")  # Its context. The rows of a group hold the same array.
    episode_tokens = Column("episode_tokens")  # The number of trained tokens in all of its episode's rows.
    observed_before = Column("observed_before")  # The number of tokens observed since its episode's previous row.
    reward_baseline = Column("reward_baseline")  # The score of its group's greedy episode, or 0.
    fields = Column("row_fields")  # The columns of the data's row, if an estimator of the user's may want them.
    extras = Column("reward_extras")  # The reward's extras, likewise.
    distillation_teacher = Column("distillation_teacher")  # The number of its teacher, under distillation.
    # For each row under router replay, its `RowExperts`: the engine's (R3), or those of the old log-probs' pass (R2).
    experts = Column("experts")
    # For each row, the pictures that its ids show. The column exists only if a row has any.
    images = Column("images")
    # For each token, from `build_batch`.
    response_ids = Column("response_ids")
    response_mask = Column("response_mask")  # Whether the token is trained.
    turn_ends = Column("turn_ends")  # Whether it is the last of a turn.
    token_level_scores = Column("token_level_scores")  # Its reward, before any KL penalty.
    rollout_log_probs = Column("rollout_log_probs")  # The engine's log-prob. A trained observation has NaN.
    versions = Column("versions")  # The version of the weights that sampled it. An observation has -1.
    temperatures = Column("temperatures")  # NaN stands for the run's. The column exists only if a turn had another.
    # For each token, from the workers' passes.
    log_probs = Column("log_probs")  # The actor's, in the pass that produced them.
    entropy = Column("entropy")
    old_log_probs = Column("old_log_probs")  # The actor's before the step's first update.
    ref_log_prob = Column("ref_log_prob")
    values = Column("values")
    rm_scores = Column("rm_scores")
    sum_pi_squared = Column("sum_pi_squared")  # The sum of all the squared probabilities, under the old weights.
    distillation_log_probs = Column("distillation_log_probs")  # Its teacher's log-prob.
    distillation_top_ids = Column("distillation_top_ids")  # The teacher's k likeliest tokens in its place,
    distillation_top_log_probs = Column("distillation_top_log_probs")  # and their log-probs.
    distillation_loss = Column("distillation_loss")
    # For each token, from the learner.
    token_level_rewards = Column("token_level_rewards")  # The score after any KL penalty.
    advantages = Column("advantages")
    returns = Column("returns")
    rollout_is_weights = Column("rollout_is_weights")
    chosen = Column("chosen")  # Whether a loss such as clip_cov holds the token back.

    @classmethod
    def of(cls, data: DataProto) -> "Batch":
        """Return the same columns as a `Batch`. Nothing is copied, so a column added to one appears in both."""
        return data if isinstance(data, Batch) else cls(data.batch, data.non_tensor_batch, data.meta_info)

    @classmethod
    def teacher_columns(cls, top_k: bool) -> tuple[str, ...]:
        """Return the columns that a teacher adds for a loss over its top k tokens, or for one at the sampled token."""
        return (cls.distillation_top_ids, cls.distillation_top_log_probs) if top_k else (cls.distillation_log_probs,)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self.__dataclass_fields__ and name not in COLUMN_NAMES:
            raise AttributeError(f"A batch has no column called {name}. Use `add` for a column of your own.")
        super().__setattr__(name, value)

    def has(self, name: str) -> bool:
        return name in self.non_tensor_batch

    def column(self, name: str) -> np.ndarray:
        if not self.has(name):
            raise MissingColumn(f"The batch has no column {name}. It has {', '.join(self.non_tensor_batch)}.")
        return self.non_tensor_batch[name]

    def add(self, name: str, values: np.ndarray) -> None:
        self.non_tensor_batch[str(name)] = values
        self.check_consistency()

    def take(self, names: Iterable[str]) -> "Batch":
        """Return just these columns, and raise if one is missing. With no row to read, none counts as missing."""
        columns = {str(name): self.column(name) for name in names if len(self) or self.has(name)}
        return Batch(non_tensor_batch=columns, meta_info=dict(self.meta_info))

    def trained_values(self, column: str) -> np.ndarray:
        """Return a per-token column's values at all trained tokens, end to end."""
        return joined(self.column(column))[joined(self.response_mask)]

    def trained_blocks(self, *columns: str) -> Iterator[list[np.ndarray]]:
        """Yield `trained_values` of these columns a few rows at a time, so that no copy of a whole column is made."""
        masks, ragged = self.response_mask, [self.column(name) for name in columns]
        numbers = np.cumsum([*map(len, masks)]) // _BLOCK_TOKENS
        for start, stop in pairwise([0, *np.flatnonzero(np.diff(numbers)) + 1, len(masks)]):
            mask = joined(masks[start:stop])
            index = slice(None) if mask.all() else mask
            yield [joined(rows[start:stop])[index] for rows in ragged]

    def _rows(self, tensor_index: Any, array_index: Any) -> "Batch":
        return Batch.of(super()._rows(tensor_index, array_index))


COLUMN_NAMES = frozenset(name for name, value in vars(Batch).items() if isinstance(value, Column))


def joined(ragged: np.ndarray) -> np.ndarray:
    """Return the rows of a per-token column end to end."""
    return np.concatenate(list(ragged))


def any_in_row(ragged: np.ndarray) -> np.ndarray:
    """Return, for each row of a per-token column, whether any of its values is true or other than 0."""
    return np.array([row.any() for row in ragged], dtype=bool)
