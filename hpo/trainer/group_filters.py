"""Filters choose which groups a step trains on."""

from collections.abc import Sequence
from typing import Literal, Protocol

from hpo.errors import ConfigError
from hpo.trainer.groups import Group, Sample


class GroupFilter(Protocol):
    # At group scope it judges each group alone, and the collector replaces those that it rejects.
    # At batch scope it sees the step's whole batch once, and nothing is replaced.
    scope: Literal["group", "batch"]

    def keep(self, groups: Sequence[Group]) -> list[bool]: ...


class VariedGroups:
    """DAPO's filter: a group whose samples all score the same teaches nothing."""

    scope: Literal["group", "batch"] = "group"

    def __init__(self, metric: str | None) -> None:
        self._metric = metric

    def keep(self, groups: Sequence[Group]) -> list[bool]:
        # Distinct values and not a deviation above 0, which rounding gives to equal ones.
        return [len(set(map(self._measure, group.usable))) > (len(group.samples) > 1) for group in groups]

    def _measure(self, sample: Sample) -> float:
        if self._metric in (None, "seq_reward", "seq_final_reward"):
            return sample.score
        if self._metric not in sample.extras:
            known = ", ".join(["seq_reward", "seq_final_reward", *sample.extras])
            raise ConfigError(f"algorithm.filter_groups.metric={self._metric} is not among the reward's: {known}.")
        return sample.extras[self._metric]
