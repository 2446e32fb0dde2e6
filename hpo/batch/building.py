"""Turning scored groups into the rows of a batch."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from hpo.agents.trajectory import Row
from hpo.batch.batch import COLUMN_NAMES, Batch
from hpo.batch.experts import share_in_batch
from hpo.batch.groups import Group, Sample
from hpo.config.distillation_schema import DistillationConfig
from hpo.config.schema import Config
from hpo.errors import ConfigError, HpoError, RewardError, as_config_error
from hpo.images.token_ids import pictures_in
from hpo.plan.roles import roles_of
from hpo.protocol import object_column
from hpo.registry import ADVANTAGE_ESTIMATORS, COLUMNS

EpisodeColumns = Mapping[str, Callable[[Sample], Any]]


def registered_columns(config: Config) -> list[str]:
    """Return the declared columns that come from `register_column`. Raises for one that nothing would add."""
    of_roles = {role.column for role in roles_of(config)}
    names = [
        name for name in dict.fromkeys(config.declared_columns) if name not in of_roles and name not in COLUMN_NAMES
    ]
    for name in names:
        COLUMNS.get(name)
    if taken := [name for name in config.declared_numbers if name in COLUMN_NAMES or name in config.declared_columns]:
        raise ConfigError(f"{taken[0]} is a column of the batch, so a part's traits cannot list it among `numbers`.")
    return names


def run_columns(config: Config) -> EpisodeColumns:
    """Return the values that the configured parts need of each episode, by column."""
    columns = dict(teacher_column(config.distillation)) if config.distillation.enabled else {}
    if config.learns_from_rewards and config.algorithm.traits.needs_reward_parts:
        columns |= {reward_part_column(name): partial(_reward_part, name) for name in config.algorithm.gdpo_reward_keys}
    if config.learns_from_rewards and not ADVANTAGE_ESTIMATORS.is_own(config.algorithm.adv_estimator):
        columns |= {Batch.fields: lambda sample: sample.prompt.fields, Batch.extras: lambda sample: sample.extras}
    return columns | {name: partial(_declared_number, name) for name in config.declared_numbers}


def _declared_number(name: str, sample: Sample) -> np.float32:
    fields = sample.prompt.fields
    known = (fields.get("extra_info") or {}) | fields | sample.extras
    if not isinstance(value := known.get(name), int | float) or not np.isfinite(value):
        raise RewardError(
            f"{sample.prompt.place}: a plug-in asks for {name}, which must be a finite number among the reward's "
            f"extras, the row's columns or its extra_info, and is {value!r:.60}. "
            f"They have: {', '.join(map(str, known))}."
        )
    return np.float32(value)


def teacher_column(settings: DistillationConfig) -> EpisodeColumns:
    return {Batch.distillation_teacher: lambda sample: teacher_number(settings, sample.prompt.fields)}


def teacher_number(settings: DistillationConfig, fields: Mapping[str, Any]) -> int:
    """Return the place of a row's teacher among the teachers, or -1 if it has none."""
    keys = [str(teacher.key) for teacher in settings.teachers.values()]
    if len(keys) == 1:
        return 0
    value = str(fields.get(settings.teacher_key))
    return keys.index(value) if value in keys else -1


def reward_part_column(name: str) -> str:
    return f"reward/{name}"


def _reward_part(name: str, sample: Sample) -> float:
    if not isinstance(value := sample.extras.get(name), int | float) or not np.isfinite(value):
        raise RewardError(
            f"{sample.prompt.place}: algorithm.gdpo_reward_keys names {name}, which must be a finite number in the "
            f"reward's result, and is {value!r:.60}. The result has: {', '.join(sample.extras) or 'only a score'}."
        )
    return float(value)


def build_batch(
    groups: Sequence[Group], extra_columns: Collection[str] = (), episode_columns: EpisodeColumns | None = None
) -> Batch:
    """Return the rows of the groups' usable episodes. `extra_columns` name functions under `register_column`."""
    episodes = [(group, sample) for group in groups for sample in group.usable]
    has_temperatures = any(turn.temperature for _, sample in episodes for turn in sample.trajectory.turns)
    has_experts = any(row.experts for _, sample in episodes for row in sample.trajectory.rows)
    # Rows hold the same object for equal pictures, so that one is pickled once.
    pictures = {key: each for _, sample in episodes for key, each in sample.trajectory.images.items()}
    rows: list[dict[str, Any]] = []
    for number, (group, sample) in enumerate(episodes):
        of_episode = {
            Batch.uid: group.uid,
            Batch.episode: number,
            Batch.episode_tokens: sum(int(row.trained.sum()) for row in sample.trajectory.rows),
            Batch.reward_baseline: group.baseline.score if group.baseline else 0.0,
            **{name: compute(sample) for name, compute in (episode_columns or {}).items()},
        }
        own = [row | of_episode for row in _rows(sample, has_temperatures, has_experts, extra_columns)]
        rows += [row | more for row, more in zip(own, sample.computed, strict=True)] if sample.computed else own
    for row in rows if pictures else ():
        row[Batch.images] = pictures_in(np.concatenate([row[Batch.prompt_ids], row[Batch.response_ids]]), pictures)
    batch = Batch(non_tensor_batch={str(name): _column([row[name] for row in rows]) for name in rows[0]})
    share_in_batch(batch)
    return batch


def _rows(
    sample: Sample, has_temperatures: bool, has_experts: bool, extra_columns: Collection[str]
) -> Iterator[dict[Any, Any]]:
    """Yield the columns of each of the episode's rows that has a response."""
    assert sample.token_scores is not None
    trajectory, start = sample.trajectory, 0
    values = {Batch.token_level_scores: sample.token_scores, **{name: _compute(name, sample) for name in extra_columns}}
    for number, row in enumerate(trajectory.rows):
        tokens = slice(start, start := start + len(row.response_ids))
        if len(row.response_ids):
            yield {
                Batch.prompt_ids: row.prompt_ids,
                Batch.response_ids: row.response_ids,
                Batch.response_mask: row.trained,
                Batch.rollout_log_probs: _engine_log_probs(row),
                Batch.turn_ends: trajectory.turn_ends(number),
                Batch.versions: row.versions,
                Batch.observed_before: len(row.observed_ids),
                **({Batch.temperatures: trajectory.temperatures(number)} if has_temperatures else {}),
                **({Batch.experts: row.experts} if has_experts else {}),
                **{name: each[tokens] if each.ndim else each.item() for name, each in values.items()},
            }


def _compute(name: str, sample: Sample) -> np.ndarray:
    """Return a registered column's number for the episode, or its numbers for the episode's tokens."""
    with as_config_error(f"{sample.prompt.place}: computing the column {name}"):
        values = np.asarray(COLUMNS.get(name)(sample), dtype=np.float32)
    tokens = len(sample.trajectory.response_ids)
    if values.shape not in ((), (tokens,)) or not np.isfinite(values).all():
        raise HpoError(
            f"{sample.prompt.place}: the column {name} must be one finite number, or one for each of the episode's "
            f"{tokens} response tokens, and is {values!r:.80}."
        )
    return values


def _column(values: list[Any]) -> np.ndarray:
    return np.array(values) if isinstance(values[0], int | float | np.number) else object_column(values)


def _engine_log_probs(row: Row) -> np.ndarray:
    observed = row.trained & ~row.sampled
    return np.where(observed, np.nan, row.log_probs) if observed.any() else row.log_probs
