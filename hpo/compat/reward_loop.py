"""`experimental.reward_loop`: the base class of managers that score one sample at a time."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from hpo.protocol import DataProto
from hpo.rewards.managers import get_reward_manager_cls, register

__all__ = ["RawRewardFn", "RewardLoopManagerBase", "RewardManagerBase", "get_reward_manager_cls", "register"]

RawRewardFn = Callable[..., Any]


class RewardManagerBase(ABC):
    """It is built once, on the event loop on which `run_single` then runs."""

    _class_initialized = False

    def __init__(self, config: Any, tokenizer: Any, compute_score: RawRewardFn | None = None) -> None:
        self.config, self.tokenizer, self.compute_score = config, tokenizer, compute_score
        self.loop = asyncio.get_event_loop()
        self.init_class(config, tokenizer)

    @classmethod
    def init_class(cls, config: Any, tokenizer: Any) -> None:
        """Set up what all instances share."""
        cls._class_initialized = True

    @abstractmethod
    async def run_single(self, data: DataProto) -> dict[str, Any]:
        """Return `reward_score`, and optionally a dictionary `reward_extra_info`, for a batch of one row."""


RewardLoopManagerBase = RewardManagerBase  # Its name in verl 0.7.
