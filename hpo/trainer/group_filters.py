"""Filters choose which groups a step trains on."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Literal, Protocol

from hpo.config.schema import Config
from hpo.errors import ConfigError
from hpo.trainer.groups import Group, Sample

Scope = Literal["group", "wave", "batch"]
FinalRewards = Callable[[Sequence[Group]], Mapping[Sample, float]]
_ROUNDING = 1e-6  # Equal responses differ by about this much in their log-probs.


class GroupFilter(Protocol):
    # At group scope it judges each group alone, and the collector replaces those that it rejects.
    # At wave scope likewise, but on the training thread after the groups in flight, so it may use the workers.
    # At batch scope it sees the step's whole batch once, and nothing is replaced.
    scope: Scope

    def keep(self, groups: Sequence[Group]) -> list[bool]: ...


class VariedGroups:
    """DAPO's filter: a group whose samples all score the same teaches nothing."""

    scope: Scope = "group"

    def __init__(self, metric: str | None) -> None:
        self._metric = metric

    def keep(self, groups: Sequence[Group]) -> list[bool]:
        # Distinct values and not a deviation above 0, which rounding gives to equal ones.
        return [len(set(map(self._measure, group.usable))) > (len(group.samples) > 1) for group in groups]

    def _measure(self, sample: Sample) -> Hashable:
        if self._metric in (None, "seq_reward", "seq_final_reward"):
            return sample.score
        if self._metric not in sample.extras:
            known = ", ".join(["seq_reward", "seq_final_reward", *sample.extras])
            raise ConfigError(f"algorithm.filter_groups.metric={self._metric} is not among the reward's: {known}.")
        if not isinstance(value := sample.extras[self._metric], Hashable):
            raise ConfigError(f"algorithm.filter_groups.metric={self._metric} must be one value, not {value!r:.60}.")
        return value


class VariedFinalRewards:
    """The same on the reward after its KL penalty, which needs the actor's and the reference's log-probs."""

    scope: Scope = "wave"

    def __init__(self, final_rewards: FinalRewards) -> None:
        self._final_rewards = final_rewards

    def keep(self, groups: Sequence[Group]) -> list[bool]:
        rewards = self._final_rewards(groups)
        by_group = [[rewards[sample] for sample in group.usable] for group in groups]
        return [
            bool(own) and (len(group.samples) == 1 or max(own) - min(own) > _ROUNDING)
            for group, own in zip(groups, by_group, strict=True)
        ]


def configured_filter(config: Config, final_rewards: FinalRewards) -> GroupFilter | None:
    settings = config.algorithm.filter_groups
    if not settings.enable:
        return None
    if settings.metric == "seq_final_reward" and config.algorithm.use_kl_in_reward:
        return VariedFinalRewards(final_rewards)
    return VariedGroups(settings.metric)
