"""The rest of `trainer.ppo.core_algos`: its registries, its second names and its older functions."""

from types import SimpleNamespace

from torch import Tensor

from hpo.algorithms.advantages import compute_grpo_outcome_advantage, compute_rloo_outcome_advantage
from hpo.algorithms.aggregation import agg_loss
from hpo.algorithms.losses import compute_policy_loss_vanilla
from hpo.compat.torch_functional import entropy_from_logits
from hpo.registry import ADVANTAGE_ESTIMATORS, POLICY_LOSSES

ADV_ESTIMATOR_REGISTRY, POLICY_LOSS_REGISTRY = ADVANTAGE_ESTIMATORS.parts, POLICY_LOSSES.parts
compute_grpo_vectorized_outcome_advantage = compute_grpo_outcome_advantage
compute_rloo_vectorized_outcome_advantage = compute_rloo_outcome_advantage


def compute_rewards(token_level_scores: Tensor, old_log_prob: Tensor, ref_log_prob: Tensor, kl_ratio: float) -> Tensor:
    return token_level_scores - kl_ratio * (old_log_prob - ref_log_prob)


def compute_entropy_loss(logits: Tensor, response_mask: Tensor, loss_agg_mode: str = "token-mean") -> Tensor:
    return agg_loss(entropy_from_logits(logits), response_mask, loss_agg_mode)


def compute_policy_loss(
    old_log_prob: Tensor,
    log_prob: Tensor,
    advantages: Tensor,
    response_mask: Tensor,
    cliprange: float | None = None,
    cliprange_low: float | None = None,
    cliprange_high: float | None = None,
    clip_ratio_c: float = 3.0,
    loss_agg_mode: str = "token-mean",
) -> tuple[Tensor, ...]:
    """Return PPO's loss, and then its metrics pg_clipfrac, ppo_kl and pg_clipfrac_lower."""
    clips = SimpleNamespace(
        clip_ratio=cliprange, clip_ratio_low=cliprange_low, clip_ratio_high=cliprange_high, clip_ratio_c=clip_ratio_c
    )
    loss, metrics = compute_policy_loss_vanilla(old_log_prob, log_prob, advantages, response_mask, loss_agg_mode, clips)
    return loss, *(loss.new_tensor(metrics[f"actor/{name}"]) for name in ("pg_clipfrac", "ppo_kl", "pg_clipfrac_lower"))
