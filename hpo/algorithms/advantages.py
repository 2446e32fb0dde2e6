"""Advantage estimators. Each takes [episodes, tokens] tensors and returns (advantages, returns).

Statistics are taken in float64, because float32 turns a group of equal rewards into noise divided by noise.

Padding can be many times the real tokens, so the trainer spares the built-in ones from it. One that takes
`episode_ends` gets all episodes in a single line, and one that `needs_only_totals` gets a single column.
"""

from collections.abc import Callable, Hashable, Iterable
from enum import StrEnum
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from hpo.algorithms.masked import masked_mean, masked_whiten
from hpo.registry import ADVANTAGE_ESTIMATORS

Estimate = tuple[Tensor, Tensor]
Estimator = TypeVar("Estimator", bound=Callable[..., Estimate])
register_adv_est = ADVANTAGE_ESTIMATORS.register


class AdvantageEstimator(StrEnum):
    GAE = "gae"
    GRPO = "grpo"
    OPO = "opo"
    REINFORCE_BASELINE = "reinforce_baseline"
    REINFORCE_PLUS_PLUS = "reinforce_plus_plus"
    REINFORCE_PLUS_PLUS_BASELINE = "reinforce_plus_plus_baseline"
    REMAX = "remax"
    RLOO = "rloo"


def get_adv_estimator_fn(name_or_enum: str) -> Callable[..., Estimate]:
    return ADVANTAGE_ESTIMATORS.get(name_or_enum)


def needs_only_totals(estimator: Estimator) -> Estimator:
    """Marks an estimator that gives the same result when an episode is one token whose mask is its length."""
    estimator.needs_only_totals = True  # type: ignore[attr-defined]
    return estimator


class _Groups:
    """Sums over the rows that share a prompt, given back for each row."""

    def __init__(self, index: Iterable[Hashable], rewards: Tensor) -> None:
        numbers: dict[Hashable, int] = {}
        names = index.tolist() if isinstance(index, Tensor) else index
        self.number = torch.tensor([numbers.setdefault(name, len(numbers)) for name in names], device=rewards.device)
        self.scores = rewards.double().sum(-1)
        self.size = self.reduce(torch.ones_like(self.scores))

    def reduce(self, values: Tensor, how: str = "sum") -> Tensor:
        return torch.zeros_like(values).scatter_reduce(0, self.number, values, how, include_self=False)[self.number]

    def centred_scores(self, weights: Tensor | None = None) -> Tensor:
        """Each score less its group's mean. A group of one has no baseline."""
        weights = torch.ones_like(self.scores) if weights is None else weights.double()
        # Measured from the group's best, equal scores are exact zeros before anything is rounded.
        shifted = self.scores - self.reduce(self.scores, "amax")
        mean = self.reduce(shifted * weights) / self.reduce(weights).clamp(min=1)
        return torch.where(self.size > 1, shifted - mean, self.scores)


def _on_tokens(row_values: Tensor, mask: Tensor, like: Tensor) -> Estimate:
    advantages = row_values.to(like.dtype)[:, None] * mask.to(like.dtype)
    return advantages, advantages


def _cut(values: Tensor, episode_ends: Tensor | None) -> Tensor:
    return values if episode_ends is None else values.masked_fill(episode_ends, 0)


def _reverse_scan(terms: Tensor, decay: Tensor, episode_ends: Tensor | None = None) -> Tensor:
    """x[t] = terms[t] + decay[t] * x[t + 1]. Pairs of tokens make the same problem at half the length."""
    if (length := terms.shape[1]) <= 1:
        return terms.double()
    terms, decay = (pad(each.double(), (0, length % 2)) for each in (terms, _cut(decay, episode_ends)))
    even = _reverse_scan(terms[:, ::2] + decay[:, ::2] * terms[:, 1::2], decay[:, ::2] * decay[:, 1::2])
    odd = terms[:, 1::2] + decay[:, 1::2] * pad(even[:, 1:], (0, 1))
    return torch.stack([even, odd], dim=-1).flatten(1)[:, :length]


def _setting(config: Any, name: str, default: Any) -> Any:
    return default if config is None else getattr(config, name, default)


@register_adv_est(AdvantageEstimator.GAE)
def compute_gae_advantage_return(
    token_level_rewards: Tensor,
    values: Tensor,
    response_mask: Tensor,
    gamma: float,
    lam: float,
    episode_ends: Tensor | None = None,
) -> Estimate:
    """Generalised advantage estimation over the sampled tokens; an observation between them takes no time."""
    sampled = response_mask.bool()
    advantages = _reverse_scan(
        *_gae_terms(token_level_rewards, values, sampled, gamma, lam, episode_ends), episode_ends
    )
    return _whitened_with_returns(advantages, values, sampled, token_level_rewards.dtype)


def compute_bi_level_gae_advantage_return(
    token_level_rewards: Tensor,
    values: Tensor,
    response_mask: Tensor,
    turn_ends: Tensor,
    gamma: float,
    lam: float,
    high_level_gamma: float,
    episode_ends: Tensor | None = None,
) -> Estimate:
    """GAE over the turns' last tokens, and from each of those back through its own turn (Wang et al., 2025)."""
    sampled, ends = response_mask.bool(), turn_ends.bool()
    turn_terms = _gae_terms(token_level_rewards, values, ends, high_level_gamma, lam, episode_ends)
    of_turns = _reverse_scan(*turn_terms, episode_ends)
    deltas, decay = _gae_terms(token_level_rewards, values, sampled, gamma, lam, episode_ends)
    advantages = _reverse_scan(torch.where(ends, of_turns, deltas), decay.masked_fill(ends, 0), episode_ends)
    return _whitened_with_returns(advantages, values, sampled, token_level_rewards.dtype)


def _gae_terms(
    rewards: Tensor, values: Tensor, steps: Tensor, gamma: float, lam: float, episode_ends: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The temporal differences and their decay, where time passes only at `steps`."""
    values = torch.where(steps, values.double(), 0)
    next_values = _cut(pad(_reverse_scan(values, ~steps, episode_ends)[:, 1:], (0, 1)), episode_ends)
    deltas = torch.where(steps, rewards + gamma * next_values - values, 0)
    return deltas, torch.ones_like(deltas).masked_fill(steps, gamma * lam)


def _whitened_with_returns(advantages: Tensor, values: Tensor, sampled: Tensor, dtype: torch.dtype) -> Estimate:
    returns = torch.where(sampled, advantages + values, 0)
    return (masked_whiten(advantages, sampled) * sampled).to(dtype), returns.to(dtype)


@register_adv_est(AdvantageEstimator.GRPO)
@needs_only_totals
def compute_grpo_outcome_advantage(
    token_level_rewards: Tensor,
    response_mask: Tensor,
    index: Iterable[Hashable],
    epsilon: float = 1e-6,
    norm_adv_by_std_in_grpo: bool | None = None,
    config: Any = None,
) -> Estimate:
    """The score's distance from its group's mean: in standard deviations, or for Dr. GRPO as it is."""
    if norm_adv_by_std_in_grpo is None:
        norm_adv_by_std_in_grpo = _setting(config, "norm_adv_by_std_in_grpo", True)
    groups = _Groups(index, token_level_rewards)
    advantages = groups.centred_scores()
    if norm_adv_by_std_in_grpo:
        std = (groups.reduce(advantages.square()) / (groups.size - 1)).sqrt()
        advantages = advantages / (torch.where(groups.size > 1, std, 1) + epsilon)
    return _on_tokens(advantages, response_mask, token_level_rewards)


@register_adv_est(AdvantageEstimator.RLOO)
@needs_only_totals
def compute_rloo_outcome_advantage(
    token_level_rewards: Tensor, response_mask: Tensor, index: Iterable[Hashable], config: Any = None
) -> Estimate:
    """The score less the mean of the group's other scores."""
    groups = _Groups(index, token_level_rewards)
    advantages = groups.centred_scores() * groups.size / (groups.size - 1).clamp(min=1)
    return _on_tokens(advantages, response_mask, token_level_rewards)


@register_adv_est(AdvantageEstimator.OPO)
@needs_only_totals
def compute_opo_outcome_advantage(
    token_level_rewards: Tensor, response_mask: Tensor, index: Iterable[Hashable], config: Any = None
) -> Estimate:
    """The score less the group's mean, weighted by response length."""
    advantages = _Groups(index, token_level_rewards).centred_scores(weights=response_mask.sum(-1))
    return _on_tokens(advantages, response_mask, token_level_rewards)


@register_adv_est(AdvantageEstimator.REINFORCE_PLUS_PLUS)
def compute_reinforce_plus_plus_outcome_advantage(
    token_level_rewards: Tensor,
    response_mask: Tensor,
    config: Any = None,
    index: Any = None,
    episode_ends: Tensor | None = None,
) -> Estimate:
    """The discounted reward to go, whitened over the batch."""
    sampled, dtype = response_mask.bool(), token_level_rewards.dtype
    decay = torch.ones_like(sampled, dtype=torch.float64).masked_fill(sampled, _setting(config, "gamma", 1.0))
    returns = _reverse_scan(token_level_rewards * sampled, decay, episode_ends) * sampled
    return (masked_whiten(returns, sampled) * sampled).to(dtype), returns.to(dtype)


@register_adv_est(AdvantageEstimator.REINFORCE_PLUS_PLUS_BASELINE)
@needs_only_totals
def compute_reinforce_plus_plus_baseline_outcome_advantage(
    token_level_rewards: Tensor, response_mask: Tensor, index: Iterable[Hashable], config: Any = None
) -> Estimate:
    """The score less its group's mean, whitened over the batch's tokens."""
    centred = _Groups(index, token_level_rewards).centred_scores()[:, None].expand_as(response_mask)
    advantages = (masked_whiten(centred, response_mask) * response_mask).to(token_level_rewards.dtype)
    return advantages, advantages


@register_adv_est(AdvantageEstimator.REINFORCE_BASELINE)
@needs_only_totals
def compute_reinforce_baseline_outcome_advantage(
    token_level_rewards: Tensor, response_mask: Tensor, index: Iterable[Hashable], config: Any = None
) -> Estimate:
    """OpenRLHF's form of the above: clipped to ±10 before whitening, which is by the population's variance."""
    centred = _Groups(index, token_level_rewards).centred_scores().clamp(-10, 10)
    lengths = response_mask.sum(-1)
    centred = centred - masked_mean(centred, lengths)
    scale = masked_mean(centred.square(), lengths).clamp(min=1e-8).rsqrt()
    return _on_tokens(centred * scale, response_mask, token_level_rewards)


@register_adv_est(AdvantageEstimator.REMAX)
def compute_remax_outcome_advantage(
    token_level_rewards: Tensor,
    reward_baselines: Tensor,
    response_mask: Tensor,
    config: Any = None,
    index: Any = None,
    episode_ends: Tensor | None = None,
) -> Estimate:
    """The reward to go, less the score of the prompt's greedy response."""
    mask = response_mask.to(token_level_rewards.dtype)
    returns = _reverse_scan(token_level_rewards * mask, torch.ones_like(mask), episode_ends).to(mask.dtype) * mask
    if episode_ends is None:
        return returns - reward_baselines[:, None] * mask, returns
    return returns - reward_baselines[episode_ends.cumsum(-1) - episode_ends.long()] * mask, returns
