"""Filters choose which groups a step trains on."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any, Literal, Protocol, get_args

import numpy as np

from hpo.batch.extras import ACCURACY
from hpo.config.schema import Config
from hpo.errors import ConfigError, as_config_error
from hpo.registry import GROUP_FILTERS

if TYPE_CHECKING:  # They would bring in transformers, and every reward process imports the plug-ins that import this.
    from hpo.batch.groups import Group, Sample

Scope = Literal["group", "wave", "batch"]
FinalRewards = Callable[[Sequence["Group"]], Mapping["Sample", float]]
# It takes a class or a function, which is called with the config and the learner's `final_rewards`.
register_group_filter = GROUP_FILTERS.register
_ROUNDING = 1e-6  # Equal responses differ by about this much in their log-probs.
_FILTER_METRIC = "algorithm.filter_groups.metric"


class GroupFilter(Protocol):
    # At group scope it judges each group alone, and the collector replaces those that it rejects.
    # At wave scope likewise, but on the training thread after the groups in flight, so it may use the workers.
    # At batch scope it sees the step's whole batch once, and nothing is replaced.
    scope: Scope

    def keep(self, groups: Sequence[Group]) -> list[bool]: ...

    def metrics(self, offered: Sequence[Group], kept: Sequence[Group]) -> dict[str, float]:
        """Return the filter's own metrics for a step. Only a filter at batch scope is asked."""
        return {}


class _ByMetric(GroupFilter):
    """A filter that judges a group by a metric. With `final_rewards`, that is the reward after its KL penalty."""

    def __init__(self, metric: str | None, final_rewards: FinalRewards | None = None) -> None:
        self._metric, self._final_rewards = metric, final_rewards
        self.scope: Scope = "wave" if final_rewards else "group"

    def keep(self, groups: Sequence[Group]) -> list[bool]:
        rewards = self._final_rewards(groups) if self._final_rewards else None
        return [
            bool(group.usable)
            and self._passes(
                [rewards[each] for each in group.usable] if rewards else _measures(group, self._metric, _FILTER_METRIC),
                len(group.samples),
            )
            for group in groups
        ]

    def _passes(self, values: list[Any], group_size: int) -> bool:
        raise NotImplementedError


class VariedGroups(_ByMetric):
    """DAPO's filter: a group whose samples all score the same teaches nothing."""

    def _passes(self, values: list[Any], group_size: int) -> bool:
        # Distinct values and not a deviation above 0, which rounding gives to equal ones.
        varies = max(values) - min(values) > _ROUNDING if self._final_rewards else len(set(values)) > 1
        return varies or group_size == 1


class MeanInRange(_ByMetric):
    """OpenRLHF's filter: the group's mean lies strictly between two bounds."""

    def __init__(self, bounds: Sequence[float], metric: str | None, final_rewards: FinalRewards | None = None) -> None:
        super().__init__(metric, final_rewards)
        self._low, self._high = map(np.float32, bounds)  # Scores are float32, in which 0.1 is above a float64's 0.1.

    def _passes(self, values: list[Any], group_size: int) -> bool:
        return bool(self._low < np.float32(fmean(_numbers(values, self._metric, _FILTER_METRIC))) < self._high)


class TopSpread(GroupFilter):
    """RAGEN's filter: it keeps so many groups whose scores vary most, or least. A tie goes to the earlier prompt."""

    scope: Scope = "batch"

    def __init__(self, count: int, metric: str | None = None, least: bool = False) -> None:
        self._count, self._metric, self._least = count, metric, least

    def keep(self, groups: Sequence[Group]) -> list[bool]:
        # Rounded, so that the order in which rewards were added up breaks no tie.
        spreads = {group: round(self._statistics(group)["std"], 6) for group in groups if group.usable}
        kept = set(sorted(spreads, key=spreads.__getitem__, reverse=not self._least)[: self._count])
        return [group in kept for group in groups]

    def metrics(self, offered: Sequence[Group], kept: Sequence[Group]) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for prefix, groups in (("", offered), ("chosen_", kept)):
            rows = [self._statistics(group) for group in groups if group.usable]
            metrics |= {f"rollout/{prefix}in_group_{name}": fmean(row[name] for row in rows) for name in rows[0]}
        return metrics

    def _statistics(self, group: Group) -> dict[str, float]:
        key = "actor_rollout_ref.rollout.rollout_filter_metric"
        values = _numbers(_measures(group, self._metric, key), self._metric, key)
        return {"std": float(np.std(values, ddof=len(values) > 1)), "max": max(values), "mean": fmean(values)}


def _measures(group: Group, metric: str | None, key: str) -> list[Hashable]:
    if metric == ACCURACY and any(sample.error or metric in sample.extras for sample in group.usable):
        # As in the metrics, a sample that does not report it was not right.
        return [_measure(sample, metric, key) if metric in sample.extras else 0 for sample in group.usable]
    return [_measure(sample, metric, key) for sample in group.usable]


def _measure(sample: Sample, metric: str | None, key: str) -> Hashable:
    # A failed sample has no extras, only the score of `reward_model.on_error`.
    if metric in (None, "seq_reward", "seq_final_reward") or (sample.error and metric not in sample.extras):
        return sample.score
    if metric not in sample.extras:
        known = ", ".join(["seq_reward", "seq_final_reward", *sample.extras])
        raise ConfigError(f"{key}={metric} is not among the reward's: {known}.")
    if not isinstance(value := sample.extras[metric], Hashable):
        raise ConfigError(f"{key}={metric} must be one value, not {value!r:.60}.")
    return value


def _numbers(values: list[Any], metric: str | None, key: str) -> list[float]:
    if others := [value for value in values if not isinstance(value, int | float)]:
        raise ConfigError(f"{key}={metric} must be a number, not {others[0]!r:.60}.")
    return values


@register_group_filter("filter_groups")
def _filter_groups(config: Config, final_rewards: FinalRewards) -> GroupFilter:
    settings = config.algorithm.filter_groups
    after_kl = settings.metric == "seq_final_reward" and config.algorithm.use_kl_in_reward and config.needs_reference
    source = (settings.metric, final_rewards if after_kl else None)
    return MeanInRange(settings.reward_range, *source) if settings.reward_range else VariedGroups(*source)


@register_group_filter("rollout_filter")
def _rollout_filter(config: Config, final_rewards: FinalRewards) -> GroupFilter:
    rollout = config.actor_rollout_ref.rollout
    return TopSpread(config.trained_prompts, rollout.rollout_filter_metric, rollout.rollout_filter_type == "std_rev")


def configured_filters(config: Config, final_rewards: FinalRewards) -> list[GroupFilter]:
    """Build the filters that verl's and RAGEN's keys switch on, and then those in `algorithm.group_filters`."""
    is_on = {
        "filter_groups": config.algorithm.filter_groups.enable,
        "rollout_filter": config.actor_rollout_ref.rollout.rollout_filter_ratio is not None,
    } | dict.fromkeys(config.algorithm.group_filters, True)
    filters = []
    for name in (name for name, on in is_on.items() if on):
        with as_config_error(f"Building the group filter {name}"):
            filters.append(built := GROUP_FILTERS.get(name)(config, final_rewards))
        if getattr(built, "scope", None) not in get_args(Scope):
            raise ConfigError(f"The group filter {name} needs a scope: {', '.join(get_args(Scope))}.")
    return filters
