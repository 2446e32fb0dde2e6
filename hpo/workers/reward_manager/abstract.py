"""The interface of a reward manager, and the registry of them."""

from abc import ABC, abstractmethod
from typing import Any

from hpo.protocol import DataProto
from hpo.registry import REWARD_MANAGERS

register = REWARD_MANAGERS.register


class AbstractRewardManager(ABC):
    """Built once a run, by keyword: `(tokenizer, num_examine, compute_score, reward_fn_key, **reward_kwargs)`.

    A class that itself sets `scope = "group"` is called on each group as it finishes, from several threads at once.
    Any other is called once a step, on the main thread.
    """

    @abstractmethod
    def __call__(self, data: DataProto, return_dict: bool = False) -> Any:
        """Float32 rewards in the shape of `data.batch["responses"]`, where a NaN marks its row as failed.

        With `return_dict`: `reward_tensor`, `reward_extra_info` (a list for each name) and optionally
        `reward_errors` (for each row, None or why it failed).
        """


def get_reward_manager_cls(name: str) -> Any:
    return REWARD_MANAGERS.get(name)
