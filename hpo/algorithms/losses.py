"""Policy and value losses.

They have verl's signatures plus `totals`, which scales a micro-batch's loss to its share of the mini-batch's loss.
`clip_cov` and `kl_cov` also take `chosen`. The metrics are means over the unmasked tokens that a loss is given.
"""

from typing import Any

import torch
from torch import Tensor

from hpo.algorithms.aggregation import LossAndMetrics, LossTotals, PolicyLoss, agg_loss
from hpo.algorithms.covariance import choose_tokens
from hpo.algorithms.masked import masked_mean
from hpo.registry import POLICY_LOSSES

register_policy_loss = POLICY_LOSSES.register
_BY_EPISODE = "seq-mean-token-mean"
_ROUNDING = 1e-4  # How far rounding can move a float32 log-prob between two passes that are batched differently.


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
    """Compute PPO's clipped loss, with a dual clip that bounds the loss of a negative advantage (Ye et al., 2020)."""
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
    loss_agg_mode: str = _BY_EPISODE,
    config: Any = None,
    rollout_is_weights: Tensor | None = None,
    totals: LossTotals | None = None,
) -> LossAndMetrics:
    """Clip a single ratio for each row: the geometric mean of the row's token ratios (Zheng et al., 2025)."""
    log_ratio = log_prob - old_log_prob
    row_log_ratio = masked_mean(log_ratio.detach(), response_mask, axis=-1)[:, None]
    # This has the value of the row's ratio, but its gradient flows to each token's own log-prob.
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
    """Weight the REINFORCE loss by the clipped ratio, so that a clipped token keeps its gradient (MiniMax, 2025)."""
    log_ratio = _log_ratio(log_prob, old_log_prob).detach()
    ratio = log_ratio.exp()
    weights = _clip(ratio, config)
    loss = _aggregate(-weights * advantages * log_prob, rollout_is_weights, response_mask, loss_agg_mode, totals)
    return loss, _metrics(log_ratio, response_mask, clipped=weights != ratio)


@register_policy_loss("sapo")
def compute_policy_loss_sapo(
    old_log_prob: Tensor,
    log_prob: Tensor,
    advantages: Tensor,
    response_mask: Tensor,
    loss_agg_mode: str = _BY_EPISODE,
    config: Any = None,
    rollout_is_weights: Tensor | None = None,
    totals: LossTotals | None = None,
) -> LossAndMetrics:
    """Replace the clip with a sigmoid of the ratio (Gao et al., 2025). Aggregation is always seq-mean-token-mean."""
    log_ratio, gains = _log_ratio(log_prob, old_log_prob), advantages > 0
    tau = torch.full_like(log_ratio, getattr(config, "tau_neg", 1.05)).masked_fill(gains, getattr(config, "tau_pos", 1))
    losses = -advantages * 4 / tau * torch.sigmoid(tau * log_ratio.expm1())
    loss = _aggregate(losses, rollout_is_weights, response_mask, _BY_EPISODE, totals)
    return loss, _metrics(log_ratio, response_mask)


@register_policy_loss("geo_mean")
def compute_policy_loss_geo_mean(
    old_log_prob: Tensor,
    log_prob: Tensor,
    advantages: Tensor,
    response_mask: Tensor,
    loss_agg_mode: str = _BY_EPISODE,
    config: Any = None,
    rollout_is_weights: Tensor | None = None,
    totals: LossTotals | None = None,
) -> LossAndMetrics:
    """Use the geometric mean of a row's ratios, each clipped in log space (Zhao et al., 2025).

    Aggregation is always seq-mean-token-mean.
    """
    log_ratio, (low, high) = _log_ratio(log_prob, old_log_prob), _clip_widths(config)
    clipped = ((advantages > 0) & (log_ratio > high)) | ((advantages < 0) & (log_ratio < -low))
    ratio = masked_mean(torch.where(clipped, log_ratio.clamp(-low, high), log_ratio), response_mask, axis=-1).exp()
    loss = _aggregate(-advantages * ratio[:, None], rollout_is_weights, response_mask, _BY_EPISODE, totals)
    return loss, _metrics(log_ratio, response_mask, clipped)


@register_policy_loss("gpg")
def compute_policy_loss_gpg(
    old_log_prob: Tensor,
    log_prob: Tensor,
    advantages: Tensor,
    response_mask: Tensor,
    loss_agg_mode: str = "token-mean",
    config: Any = None,
    rollout_is_weights: Tensor | None = None,
    totals: LossTotals | None = None,
) -> LossAndMetrics:
    """Compute the plain policy-gradient loss, with no importance ratio (Chu et al., 2025)."""
    return _aggregate(-advantages * log_prob, rollout_is_weights, response_mask, loss_agg_mode, totals), {}


@register_policy_loss("clip_cov")
def compute_policy_loss_clip_cov(
    old_log_prob: Tensor,
    log_prob: Tensor,
    advantages: Tensor,
    response_mask: Tensor,
    loss_agg_mode: str = "token-mean",
    config: Any = None,
    rollout_is_weights: Tensor | None = None,
    totals: LossTotals | None = None,
    chosen: Tensor | None = None,
) -> LossAndMetrics:
    """Compute PPO's loss without the dual clip, and zero it at `chosen` (by default, chosen from these rows)."""
    if chosen is None:
        chosen = choose_tokens("clip_cov", log_prob, advantages, response_mask, config.policy_loss)
    log_ratio = _log_ratio(log_prob, old_log_prob)
    losses = _clipped_objective(log_ratio.exp(), advantages, config)[0].masked_fill(chosen, 0)
    loss = _aggregate(losses, rollout_is_weights, response_mask, loss_agg_mode, totals)
    return loss, _metrics(log_ratio, response_mask, clipped=chosen)


@register_policy_loss("kl_cov")
def compute_policy_loss_kl_cov(
    old_log_prob: Tensor,
    log_prob: Tensor,
    advantages: Tensor,
    response_mask: Tensor,
    loss_agg_mode: str = "token-mean",
    config: Any = None,
    rollout_is_weights: Tensor | None = None,
    totals: LossTotals | None = None,
    chosen: Tensor | None = None,
) -> LossAndMetrics:
    """Compute the unclipped loss, plus a penalty on |log-ratio| at `chosen` (by default, chosen from these rows)."""
    if chosen is None:
        chosen = choose_tokens("kl_cov", log_prob, advantages, response_mask, config.policy_loss)
    log_ratio = _log_ratio(log_prob, old_log_prob)
    # Ignore tiny log-ratios: before the weights move, the sign of a rounding error would set this term's gradient.
    distance = log_ratio.abs() * (chosen & (log_ratio.abs() > _ROUNDING))
    losses = -advantages * log_ratio.exp() + config.policy_loss.ppo_kl_coef * distance
    loss = _aggregate(losses, rollout_is_weights, response_mask, loss_agg_mode, totals)
    return loss, _metrics(log_ratio, response_mask)


@register_policy_loss("dppo_tv")
def compute_policy_loss_dppo_tv(
    old_log_prob: Tensor,
    log_prob: Tensor,
    advantages: Tensor,
    response_mask: Tensor,
    loss_agg_mode: str = "token-mean",
    config: Any = None,
    rollout_is_weights: Tensor | None = None,
    totals: LossTotals | None = None,
) -> LossAndMetrics:
    """Hold back the tokens whose probability has moved too far along with their advantage (Qi et al., 2026)."""
    change, (low, high) = log_prob.detach().exp() - old_log_prob.exp(), _clip_widths(config)
    is_free = torch.where(advantages > 0, change <= high, change >= -low)
    losses, metrics = _masked_reinforce(old_log_prob, log_prob, advantages, response_mask, is_free, config)
    return _aggregate(losses, rollout_is_weights, response_mask, loss_agg_mode, totals), metrics


@register_policy_loss("dppo_kl")
def compute_policy_loss_dppo_kl(
    old_log_prob: Tensor,
    log_prob: Tensor,
    advantages: Tensor,
    response_mask: Tensor,
    loss_agg_mode: str = "token-mean",
    config: Any = None,
    rollout_is_weights: Tensor | None = None,
    totals: LossTotals | None = None,
) -> LossAndMetrics:
    """Do as `dppo_tv`, but measure the move by the KL between the two chances of this token against all others."""
    old, new, (low, high) = old_log_prob.double().exp(), log_prob.detach().double().exp(), _clip_widths(config)
    kl = old * (old_log_prob - log_prob.detach()) + (1 - old) * ((1 - old + 1e-8) / (1 - new + 1e-8)).log()
    is_free = torch.where(advantages > 0, (kl <= high) | (new <= old), (kl <= low) | (new >= old))
    losses, metrics = _masked_reinforce(old_log_prob, log_prob, advantages, response_mask, is_free, config)
    return _aggregate(losses, rollout_is_weights, response_mask, loss_agg_mode, totals), metrics


@register_policy_loss("dro")
def compute_policy_loss_dro(
    old_log_prob: Tensor,
    log_prob: Tensor,
    advantages: Tensor,
    response_mask: Tensor,
    loss_agg_mode: str = "token-mean",
    config: Any = None,
    rollout_is_weights: Tensor | None = None,
    totals: LossTotals | None = None,
) -> LossAndMetrics:
    """Compute the plain policy-gradient loss, plus a penalty on the squared log-ratio in place of a clip."""
    if not (beta := config.policy_loss.dro_beta) or beta < 0:
        raise ValueError(f"policy_loss.dro_beta must be above 0, not {beta}")
    log_ratio = log_prob - old_log_prob
    losses = -advantages * log_prob + 0.5 * beta * log_ratio.square()
    loss = _aggregate(losses, rollout_is_weights, response_mask, loss_agg_mode, totals)
    return loss, _metrics(log_ratio, response_mask)


def compute_value_loss(
    vpreds: Tensor,
    returns: Tensor,
    values: Tensor,
    response_mask: Tensor,
    cliprange_value: float,
    loss_agg_mode: str = "token-mean",
    totals: LossTotals | None = None,
    **global_sizes: Any,
) -> tuple[Tensor, Tensor]:
    """Return PPO's clipped value loss, which is half the squared error, and the share of tokens that were clipped."""
    plain = (vpreds - returns).square()
    clipped = (vpreds.clamp(values - cliprange_value, values + cliprange_value) - returns).square()
    loss = 0.5 * agg_loss(torch.maximum(plain, clipped), response_mask, loss_agg_mode, totals, **global_sizes)
    return loss, masked_mean((clipped > plain).float(), response_mask)


def _log_ratio(log_prob: Tensor, old_log_prob: Tensor) -> Tensor:
    return (log_prob - old_log_prob).clamp(-20, 20)


def _clip_widths(config: Any) -> tuple[float, float]:
    both = getattr(config, "clip_ratio", 0.2)
    low, high = getattr(config, "clip_ratio_low", None), getattr(config, "clip_ratio_high", None)
    return both if low is None else low, both if high is None else high


def _clip(ratio: Tensor, config: Any) -> Tensor:
    low, high = _clip_widths(config)
    return ratio.clamp(1 - low, 1 + high)


def _clipped_objective(ratio: Tensor, advantages: Tensor, config: Any) -> tuple[Tensor, Tensor]:
    """Return the larger of the plain and the clipped loss at each token, and a mask of where the clipped one wins."""
    plain, clipped = -advantages * ratio, -advantages * _clip(ratio, config)
    return torch.maximum(plain, clipped), clipped > plain


def _masked_reinforce(
    old_log_prob: Tensor, log_prob: Tensor, advantages: Tensor, mask: Tensor, is_free: Tensor, config: Any
) -> tuple[Tensor, dict[str, float]]:
    """Return DPPO's token losses and metrics: REINFORCE, weighted by the capped ratio, and 0 where not `is_free`."""
    log_ratio, cap = _log_ratio(log_prob, old_log_prob).detach(), getattr(config, "clip_ratio_c", 3.0)
    losses = -advantages * log_ratio.exp().clamp(max=cap) * log_prob * is_free
    return losses, _metrics(log_ratio, mask, ~is_free, is_free & (log_ratio.exp() > cap))


def _aggregate(losses: Tensor, weights: Tensor | None, mask: Tensor, mode: str, totals: LossTotals | None) -> Tensor:
    return agg_loss(losses if weights is None else losses * weights, mask, mode, totals)


def _metrics(
    log_ratio: Tensor, mask: Tensor, clipped: Tensor | None = None, bounded: Tensor | None = None
) -> dict[str, float]:
    return {
        "actor/pg_clipfrac": 0.0 if clipped is None else masked_mean(clipped.float(), mask).item(),
        "actor/pg_clipfrac_lower": 0.0 if bounded is None else masked_mean(bounded.float(), mask).item(),
        "actor/ppo_kl": masked_mean(-log_ratio.detach(), mask).item(),
    }
