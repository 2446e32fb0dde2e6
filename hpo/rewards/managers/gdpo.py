"""verl's `gdpo` manager. An entry point announces it, so a plug-in may register the name for a manager of its own."""

from typing import Any

from hpo.protocol import DataProto
from hpo.rewards.managers.built_in import NaiveRewardManager


class GDPORewardManager(NaiveRewardManager):
    """As `naive`, and `extra_info` has the run's `experiment_name`, by which GDPO's scorer tells the model's format."""

    scope = "group"
    only_calls_function = True
    reads_only_responses = True

    def __init__(self, *arguments: Any, experiment_name: str, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self._of_the_run = {"experiment_name": experiment_name}

    def _calls(self, data: DataProto) -> list[dict[str, Any]]:
        return [call | {"extra_info": call["extra_info"] | self._of_the_run} for call in super()._calls(data)]
