"""Policy and value losses.

They have verl's signatures and one more argument, `totals`, which makes a micro-batch's loss its share of the
mini-batch's. Their metrics are means over the unmasked tokens that they are given.
"""

from typing import Any

import torch
from torch import Tensor

from hpo.algorithms.aggregation import LossAndMetrics, LossTotals, PolicyLoss, agg_loss
from hpo.algorithms.masked import masked_mean
from hpo.registry import POLICY_LOSSES

register_policy_loss = POLICY_LOSSES.register


def get_policy_loss_fn(name: str) -> PolicyLoss:
    return POLICY_LOSSES.get(name)


@register_policy_loss("vanilla")
def compute_policy_loss_vanilla(
    old_log_prob: Tensor,
    log_prob: Tensor,
    advantages: Tensor,
    response_mask: Tensor,
    loss_agg_mode: str = "token-mean",
    config: Any = None,
    rollout_is_weights: Tensor | None = None,
    totals: LossTotals | None = None,
) -> LossAndMetrics:
    """PPO's clipped objective, with a second clip that bounds the loss of a negative advantage (Ye et al., 2020)."""
    bound = getattr(config, "clip_ratio_c", 3.0)
    if bound <= 1:
        raise ValueError(f"clip_ratio_c must be above 1, not {bound}")
    log_ratio = _log_ratio(log_prob, old_log_prob)
    losses, clipped = _clipped_objective(log_ratio.exp(), advantages, config)
    bounded = (advantages < 0) & (losses > -advantages * bound)
    losses = torch.where(bounded, -advantages * bound, losses)
    loss = _aggregate(losses, rollout_is_weights, response_mask, loss_agg_mode, totals)
    return loss, _metrics(log_ratio, response_mask, clipped, bounded)


@register_policy_loss("gspo")
def compute_policy_loss_gspo(
    old_log_prob: Tensor,
    log_prob: Tensor,
    advantages: Tensor,
    response_mask: Tensor,
    loss_agg_mode: str = "seq-mean-token-mean",
    config: Any = None,
    rollout_is_weights: Tensor | None = None,
    totals: LossTotals | None = None,
) -> LossAndMetrics:
    """Clips one ratio for the whole row, the geometric mean of its tokens' (Zheng et al., 2025)."""
    log_ratio = log_prob - old_log_prob
    row_log_ratio = masked_mean(log_ratio.detach(), response_mask, axis=-1)[:, None]
    # Its value is the row's ratio, and its gradient is each token's own.
    ratio = (log_prob - log_prob.detach() + row_log_ratio).clamp(max=10).exp()
    losses, clipped = _clipped_objective(ratio, advantages, config)
    loss = _aggregate(losses, rollout_is_weights, response_mask, loss_agg_mode, totals)
    return loss, _metrics(log_ratio, response_mask, clipped)


@register_policy_loss("cispo")
def compute_policy_loss_cispo(
    old_log_prob: Tensor,
    log_prob: Tensor,
    advantages: Tensor,
    response_mask: Tensor,
    loss_agg_mode: str = "token-mean",
    config: Any = None,
    rollout_is_weights: Tensor | None = None,
    totals: LossTotals | None = None,
) -> LossAndMetrics:
    """REINFORCE weighted by the clipped ratio, so that a clipped token keeps its gradient (MiniMax, 2025)."""
    log_ratio = _log_ratio(log_prob, old_log_prob).detach()
    ratio = log_ratio.exp()
    weights = ratio.clamp(*_clip_range(config))
    loss = _aggregate(-weights * advantages * log_prob, rollout_is_weights, response_mask, loss_agg_mode, totals)
    return loss, _metrics(log_ratio, response_mask, clipped=weights != ratio)


def compute_value_loss(
    vpreds: Tensor,
    returns: Tensor,
    values: Tensor,
    response_mask: Tensor,
    cliprange_value: float,
    loss_agg_mode: str = "token-mean",
    totals: LossTotals | None = None,
) -> tuple[Tensor, Tensor]:
    """Half the squared error, with no credit for moving over `cliprange_value`. Returns the share clipped too."""
    plain = (vpreds - returns).square()
    clipped = (vpreds.clamp(values - cliprange_value, values + cliprange_value) - returns).square()
    loss = 0.5 * agg_loss(torch.maximum(plain, clipped), response_mask, loss_agg_mode, totals)
    return loss, masked_mean((clipped > plain).float(), response_mask)


def _log_ratio(log_prob: Tensor, old_log_prob: Tensor) -> Tensor:
    return (log_prob - old_log_prob).clamp(-20, 20)


def _clip_range(config: Any) -> tuple[float, float]:
    both = getattr(config, "clip_ratio", 0.2)
    low, high = getattr(config, "clip_ratio_low", None), getattr(config, "clip_ratio_high", None)
    return 1 - (both if low is None else low), 1 + (both if high is None else high)


def _clipped_objective(ratio: Tensor, advantages: Tensor, config: Any) -> tuple[Tensor, Tensor]:
    """The worse of the plain and the clipped loss at each token, and where that is the clipped one."""
    plain, clipped = -advantages * ratio, -advantages * ratio.clamp(*_clip_range(config))
    return torch.maximum(plain, clipped), clipped > plain


def _aggregate(losses: Tensor, weights: Tensor | None, mask: Tensor, mode: str, totals: LossTotals | None) -> Tensor:
    return agg_loss(losses if weights is None else losses * weights, mask, mode, totals)


def _metrics(log_ratio: Tensor, mask: Tensor, clipped: Tensor, bounded: Tensor | None = None) -> dict[str, float]:
    return {
        "actor/pg_clipfrac": masked_mean(clipped.float(), mask).item(),
        "actor/pg_clipfrac_lower": 0.0 if bounded is None else masked_mean(bounded.float(), mask).item(),
        "actor/ppo_kl": masked_mean(-log_ratio.detach(), mask).item(),
    }
