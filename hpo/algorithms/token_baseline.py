"""The optimal token baseline, which minimises the variance of the policy gradient at each place (Li et al., 2026)."""

from collections.abc import Hashable, Iterable

import torch
from torch import Tensor

from hpo.algorithms.groups import Groups


def token_baseline_advantages(
    rewards: Tensor, energy: Tensor, mask: Tensor, index: Iterable[Hashable]
) -> tuple[Tensor, Tensor]:
    """Return the advantages and the rewards to go. Where only one of a group's rows goes on, it has no baseline."""
    numbers = Groups(index, rewards).number
    advantages, returns = torch.zeros_like(rewards), torch.zeros_like(rewards)
    for members in numbers.argsort(stable=True).split(numbers.bincount().tolist()):
        own = mask[members]
        to_go = _sum_from_end(rewards[members].double() * own)
        weights = torch.where(own, energy[members], 0).cumsum(1) * own
        baseline = (to_go * weights).sum(0) / (weights.sum(0) + 1e-8)
        rows_left = (_sum_from_end(own.long()) > 0).sum(0)
        advantages[members] = ((to_go - baseline * (rows_left > 1)) * own).to(rewards.dtype)
        returns[members] = (to_go * own).to(rewards.dtype)
    return advantages, returns


def _sum_from_end(values: Tensor) -> Tensor:
    return values.flip(1).cumsum(1).flip(1)
