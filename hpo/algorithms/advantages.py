"""Advantage estimators. Each takes [episodes, tokens] tensors and returns (advantages, returns).

Padding can far outnumber the real tokens, so the trainer avoids it for the built-in estimators. An estimator that takes
`episode_ends` gets all episodes concatenated in one row, and one marked `needs_only_totals` gets a single column.
"""

from collections.abc import Callable, Hashable, Iterable
from enum import StrEnum
from typing import Any, TypeVar

import torch
from torch import Tensor

from hpo.algorithms.discounting import gae_terms, reverse_scan
from hpo.algorithms.groups import Groups
from hpo.algorithms.masked import masked_mean, masked_whiten
from hpo.algorithms.token_baseline import token_baseline_advantages
from hpo.registry import ADVANTAGE_ESTIMATORS

Estimate = tuple[Tensor, Tensor]
Estimator = TypeVar("Estimator", bound=Callable[..., Estimate])
register_adv_est = ADVANTAGE_ESTIMATORS.register


class AdvantageEstimator(StrEnum):
    GAE = "gae"
    GDPO = "gdpo"
    GPG = "gpg"
    GRPO = "grpo"
    GRPO_PASSK = "grpo_passk"
    OPO = "opo"
    OPTIMAL_TOKEN_BASELINE = "optimal_token_baseline"
    REINFORCE_BASELINE = "reinforce_baseline"
    REINFORCE_PLUS_PLUS = "reinforce_plus_plus"
    REINFORCE_PLUS_PLUS_BASELINE = "reinforce_plus_plus_baseline"
    REMAX = "remax"
    RLOO = "rloo"
    TIR_OPTIMAL_TOKEN_BASELINE = "tir_optimal_token_baseline"


def get_adv_estimator_fn(name_or_enum: str) -> Callable[..., Estimate]:
    return ADVANTAGE_ESTIMATORS.get(name_or_enum)


def needs_only_totals(estimator: Estimator) -> Estimator:
    """Mark an estimator whose result is the same if each episode is collapsed to one token, with its length as mask."""
    estimator.needs_only_totals = True  # type: ignore[attr-defined]
    return estimator


def _on_tokens(row_values: Tensor, mask: Tensor, like: Tensor) -> Estimate:
    advantages = row_values.to(like.dtype)[:, None] * mask.to(like.dtype)
    return advantages, advantages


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
    """Compute GAE over the sampled tokens. Observation tokens between them do not count as time steps."""
    sampled = response_mask.bool()
    advantages = reverse_scan(*gae_terms(token_level_rewards, values, sampled, gamma, lam, episode_ends), episode_ends)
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
    """Compute GAE over the turns' last tokens, then backwards from each of them within its turn (Wang et al., 2025)."""
    sampled, ends = response_mask.bool(), turn_ends.bool()
    turn_terms = gae_terms(token_level_rewards, values, ends, high_level_gamma, lam, episode_ends)
    of_turns = reverse_scan(*turn_terms, episode_ends)
    deltas, decay = gae_terms(token_level_rewards, values, sampled, gamma, lam, episode_ends)
    advantages = reverse_scan(torch.where(ends, of_turns, deltas), decay.masked_fill(ends, 0), episode_ends)
    return _whitened_with_returns(advantages, values, sampled, token_level_rewards.dtype)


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
    """Subtract the group's mean from each score and, except for Dr. GRPO, divide by the group's standard deviation."""
    if norm_adv_by_std_in_grpo is None:
        norm_adv_by_std_in_grpo = _setting(config, "norm_adv_by_std_in_grpo", True)
    groups = Groups(index, token_level_rewards)
    advantages = groups.centred_scores()
    if norm_adv_by_std_in_grpo:
        advantages = advantages / (groups.std() + epsilon)
    return _on_tokens(advantages, response_mask, token_level_rewards)


@register_adv_est(AdvantageEstimator.GDPO)
@needs_only_totals
def compute_gdpo_outcome_advantage(
    token_level_rewards: Tensor,
    response_mask: Tensor,
    index: Iterable[Hashable],
    reward_parts: Tensor,
    epsilon: float = 1e-6,
    config: Any = None,
) -> Estimate:
    """Give each column of `reward_parts` GRPO's advantage, and whiten their weighted sum (Liu et al., 2026)."""
    weights = _setting(config, "gdpo_reward_weights", None) or [1.0] * reward_parts.shape[1]
    parts, names = reward_parts.double().split(1, dim=1), index if isinstance(index, Tensor) else list(index)
    own = [compute_grpo_outcome_advantage(part, torch.ones_like(part), names, epsilon, None, config) for part in parts]
    total = torch.cat([advantages for advantages, _ in own], dim=1) @ parts[0].new_tensor(weights)
    whitened = masked_whiten(total[:, None].expand_as(response_mask), response_mask)
    advantages = (whitened * response_mask).to(token_level_rewards.dtype)
    return advantages, advantages


@register_adv_est(AdvantageEstimator.OPTIMAL_TOKEN_BASELINE)
def compute_optimal_token_baseline_advantage(
    token_level_rewards: Tensor,
    response_mask: Tensor,
    index: Iterable[Hashable],
    old_log_probs: Tensor,
    sum_pi_squared: Tensor,
    rollout_is_weights: Tensor | None = None,
    episode_ends: Tensor | None = None,
) -> Estimate:
    """Subtract at each place the group's mean reward to go, weighted by each row's gradient energy so far."""
    energy = _gradient_energy(old_log_probs, sum_pi_squared, rollout_is_weights)
    return token_baseline_advantages(token_level_rewards, energy, response_mask.bool(), index, episode_ends, True)


@register_adv_est(AdvantageEstimator.TIR_OPTIMAL_TOKEN_BASELINE)
def compute_multi_turn_optimal_token_baseline_advantage(
    token_level_rewards: Tensor,
    response_mask: Tensor,
    index: Iterable[Hashable],
    old_log_probs: Tensor,
    sum_pi_squared: Tensor,
    rollout_is_weights: Tensor | None = None,
    episode_ends: Tensor | None = None,
) -> Estimate:
    """Do the same with the rows lined up by their sampled tokens, so that observations take up no places."""
    energy = _gradient_energy(old_log_probs, sum_pi_squared, rollout_is_weights)
    return token_baseline_advantages(token_level_rewards, energy, response_mask.bool(), index, episode_ends, False)


def _gradient_energy(log_probs: Tensor, sum_pi_squared: Tensor, weights: Tensor | None) -> Tensor:
    """Return the squared norm of each log-prob's gradient with respect to the logits."""
    energy = (1 - 2 * log_probs.double().exp() + sum_pi_squared).clamp(min=0)  # Rounding can take it below 0.
    return energy if weights is None else energy * weights.square()


@register_adv_est(AdvantageEstimator.GRPO_PASSK)
@needs_only_totals
def compute_grpo_passk_outcome_advantage(
    token_level_rewards: Tensor,
    response_mask: Tensor,
    index: Iterable[Hashable],
    epsilon: float = 1e-6,
    config: Any = None,
) -> Estimate:
    """Give a group's best sample its lead over the runner-up, and all other samples 0 (Tang et al., 2025)."""
    groups = Groups(index, token_level_rewards)
    is_best = groups.scores == groups.reduce(groups.scores, "amax")
    runner_up = groups.reduce(groups.scores.masked_fill(is_best, -torch.inf), "amax").nan_to_num(neginf=0)
    advantages = torch.where(is_best & (groups.reduce(is_best.double()) == 1), groups.scores - runner_up, 0)
    if _setting(config, "norm_adv_by_std_in_grpo", True):
        advantages = advantages / (groups.std() + epsilon)
    return _on_tokens(advantages, response_mask, token_level_rewards)


@register_adv_est(AdvantageEstimator.GPG)
@needs_only_totals
def compute_gpg_outcome_advantage(
    token_level_rewards: Tensor, response_mask: Tensor, index: Iterable[Hashable], config: Any = None
) -> Estimate:
    """Subtract the group's mean, and divide by the share of samples whose group has a gradient (Chu et al., 2025)."""
    groups = Groups(index, token_level_rewards)
    centred = groups.centred_scores()
    useful = (groups.reduce(centred.abs()) > 0).sum().clamp(min=1)
    return _on_tokens(centred * len(centred) / useful, response_mask, token_level_rewards)


@register_adv_est(AdvantageEstimator.RLOO)
@needs_only_totals
def compute_rloo_outcome_advantage(
    token_level_rewards: Tensor, response_mask: Tensor, index: Iterable[Hashable], config: Any = None
) -> Estimate:
    """Subtract from each score the mean of the other scores in its group."""
    groups = Groups(index, token_level_rewards)
    advantages = groups.centred_scores() * groups.size / (groups.size - 1).clamp(min=1)
    return _on_tokens(advantages, response_mask, token_level_rewards)


@register_adv_est(AdvantageEstimator.OPO)
@needs_only_totals
def compute_opo_outcome_advantage(
    token_level_rewards: Tensor, response_mask: Tensor, index: Iterable[Hashable], config: Any = None
) -> Estimate:
    """Subtract from each score its group's mean, in which the scores are weighted by response length."""
    advantages = Groups(index, token_level_rewards).centred_scores(weights=response_mask.sum(-1))
    return _on_tokens(advantages, response_mask, token_level_rewards)


@register_adv_est(AdvantageEstimator.REINFORCE_PLUS_PLUS)
def compute_reinforce_plus_plus_outcome_advantage(
    token_level_rewards: Tensor,
    response_mask: Tensor,
    config: Any = None,
    index: Any = None,
    episode_ends: Tensor | None = None,
) -> Estimate:
    """Compute the discounted reward-to-go, and whiten it over the batch."""
    sampled, dtype = response_mask.bool(), token_level_rewards.dtype
    decay = torch.ones_like(sampled, dtype=torch.float64).masked_fill(sampled, _setting(config, "gamma", 1.0))
    returns = reverse_scan(token_level_rewards * sampled, decay, episode_ends) * sampled
    return (masked_whiten(returns, sampled) * sampled).to(dtype), returns.to(dtype)


@register_adv_est(AdvantageEstimator.REINFORCE_PLUS_PLUS_BASELINE)
@needs_only_totals
def compute_reinforce_plus_plus_baseline_outcome_advantage(
    token_level_rewards: Tensor, response_mask: Tensor, index: Iterable[Hashable], config: Any = None
) -> Estimate:
    """Subtract the group's mean from each score, and whiten the result over the batch's tokens."""
    centred = Groups(index, token_level_rewards).centred_scores()[:, None].expand_as(response_mask)
    advantages = (masked_whiten(centred, response_mask) * response_mask).to(token_level_rewards.dtype)
    return advantages, advantages


@register_adv_est(AdvantageEstimator.REINFORCE_BASELINE)
@needs_only_totals
def compute_reinforce_baseline_outcome_advantage(
    token_level_rewards: Tensor, response_mask: Tensor, index: Iterable[Hashable], config: Any = None
) -> Estimate:
    """Compute REINFORCE++-baseline as OpenRLHF does: clip to ±10, then whiten with the population variance."""
    centred = Groups(index, token_level_rewards).centred_scores().clamp(-10, 10)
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
    """Subtract the score of the prompt's greedy response from the reward-to-go."""
    mask = response_mask.to(token_level_rewards.dtype)
    returns = reverse_scan(token_level_rewards * mask, torch.ones_like(mask), episode_ends).to(mask.dtype) * mask
    if episode_ends is None:
        return returns - reward_baselines[:, None] * mask, returns
    return returns - reward_baselines[episode_ends.cumsum(-1) - episode_ends.long()] * mask, returns
