"""The optimal token baseline, which minimises the variance of the policy gradient at each place (Li et al., 2026)."""

from collections.abc import Hashable, Iterable

import torch
from torch import Tensor

from hpo.algorithms.groups import group_numbers


def token_baseline_advantages(
    rewards: Tensor,
    energy: Tensor,
    mask: Tensor,
    index: Iterable[Hashable],
    episode_ends: Tensor | None,
    counts_masked: bool,
) -> tuple[Tensor, Tensor]:
    """Return the advantages and the rewards to go. Where only one of a group's rows goes on, it has no baseline.

    A token is compared with those at its place in the group's other episodes. With `counts_masked`, masked tokens take
    up places too.
    """
    shape, numbers = rewards.shape, group_numbers(index, rewards.device)
    rewards, energy, mask = rewards.flatten(), energy.flatten(), mask.flatten()
    places = torch.arange(len(mask), device=mask.device)
    starts = places[:: shape[1]][1:] if episode_ends is None else places[episode_ends.flatten()][:-1] + 1
    episodes = [own if counts_masked else own[mask[own]] for own in places.tensor_split(starts.tolist())]
    advantages, returns = torch.zeros_like(rewards), torch.zeros_like(rewards)
    for members in numbers.argsort(stable=True).split(numbers.bincount().tolist()):
        group = [episodes[member] for member in members.tolist()]
        to_go = [_sum_from_end(rewards[own].double() * mask[own]) for own in group]
        weights = [torch.where(mask[own], energy[own], 0).cumsum(0) * mask[own] for own in group]
        baseline = _by_place(list(map(torch.mul, to_go, weights))) / (_by_place(weights) + 1e-8)
        baseline *= _by_place([_sum_from_end(mask[own].long()) > 0 for own in group]) > 1
        for own, own_to_go in zip(group, to_go, strict=True):
            advantages[own] = ((own_to_go - baseline[: len(own)]) * mask[own]).to(rewards.dtype)
            returns[own] = (own_to_go * mask[own]).to(rewards.dtype)
    return advantages.view(shape), returns.view(shape)


def _sum_from_end(values: Tensor) -> Tensor:
    return values.flip(0).cumsum(0).flip(0)


def _by_place(rows: list[Tensor]) -> Tensor:
    """Add up rows of different lengths, without padding them."""
    total = rows[0].new_zeros(max(map(len, rows)), dtype=torch.float64)
    for row in rows:
        total[: len(row)] += row
    return total
