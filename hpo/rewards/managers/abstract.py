"""The interface of a reward manager, and the registry of them."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from hpo.protocol import DataProto
from hpo.registry import REWARD_MANAGERS
from hpo.rewards.functions import FunctionSource, RewardFunction

logger = logging.getLogger(__name__)

register = REWARD_MANAGERS.register


class AbstractRewardManager(ABC):
    """A reward manager, built once a run with `tokenizer, num_examine, compute_score, reward_fn_key` as keywords.

    It also gets `**reward_kwargs`. Three class attributes change how it is called. Subclasses do not inherit them.

    With `scope = "group"`, it is called on each group as it finishes, from several threads at once, and otherwise once
    a step on the main thread. With `only_calls_function = True`, its scores come from `compute_score` alone, so that
    function's checks and time limit replace its own. With `reads_only_responses = True`, it gets only `responses`,
    their `attention_mask`, and `prompts` of zero width.
    """

    @abstractmethod
    def __call__(self, data: DataProto, return_dict: bool = False) -> Any:
        """Return float32 rewards in the shape of `data.batch["responses"]`. A NaN marks its row as failed.

        With `return_dict`, return a dict of `reward_tensor`, `reward_extra_info` (a list for each name) and optionally
        `reward_errors` (for each row, None or why it failed).
        """

    def _extract_reward_from_rm_scores(self, data: DataProto, return_dict: bool = False) -> Any:
        """Return the rewards that an agent or a reward model has given already, or None. The name is verl's."""
        if "rm_scores" not in data.batch:
            return None
        scores = data.batch["rm_scores"]
        return {"reward_tensor": scores, "reward_extra_info": {}} if return_dict else scores

    def prepare(self) -> None:  # noqa: B027
        """Load anything slow, such as a model. This is called once at start-up, after the rows have been checked."""

    def check_row(self, fields: Mapping[str, Any], prompt: str) -> None:  # noqa: B027
        """Check a row's columns and prompt text at start-up. Raise `DataError` to refuse the row."""

    def close(self) -> None:  # noqa: B027
        """Release the manager's resources. This is called when the run ends, even after an error."""


def only_calls_function(manager_class: type) -> bool:
    """Return whether the class itself sets `only_calls_function`. Subclasses may do anything, so none inherits it."""
    return vars(manager_class).get("only_calls_function", False)


def say_unused(manager: str, compute_score: Any, overlong_buffer: Any, **arguments: Any) -> None:
    """Log which of verl's usual arguments are set but ignored, for a manager that has its own scoring rule."""
    unused = [f"reward_model.reward_kwargs.{name}" for name, value in arguments.items() if value]
    if isinstance(compute_score, RewardFunction) and compute_score.source.location != FunctionSource.location:
        unused.append("custom_reward_function")
    if isinstance(overlong_buffer, Mapping) and overlong_buffer.get("enable"):
        unused.append("reward_model.overlong_buffer")
    if unused:
        logger.info(f"Unused, because the {manager} manager has its own rule: {', '.join(unused)}.")


def get_reward_manager_cls(name: str) -> Any:
    return REWARD_MANAGERS.get(name)
