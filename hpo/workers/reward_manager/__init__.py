"""Reward managers turn a batch of responses into rewards. Their interface is verl's."""

from hpo.workers.reward_manager.abstract import AbstractRewardManager, get_reward_manager_cls, register
from hpo.workers.reward_manager.built_in import BatchRewardManager, NaiveRewardManager, PrimeRewardManager

__all__ = [
    "AbstractRewardManager",
    "BatchRewardManager",
    "NaiveRewardManager",
    "PrimeRewardManager",
    "get_reward_manager_cls",
    "register",
]
