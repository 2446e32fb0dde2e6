"""Advantage estimators, losses and their registries, under verl's names."""

from hpo.algorithms.advantages import (
    AdvantageEstimator,
    compute_bi_level_gae_advantage_return,
    compute_gae_advantage_return,
    compute_grpo_outcome_advantage,
    compute_opo_outcome_advantage,
    compute_reinforce_baseline_outcome_advantage,
    compute_reinforce_plus_plus_baseline_outcome_advantage,
    compute_reinforce_plus_plus_outcome_advantage,
    compute_remax_outcome_advantage,
    compute_rloo_outcome_advantage,
    get_adv_estimator_fn,
    needs_only_totals,
    register_adv_est,
)
from hpo.algorithms.aggregation import LossTotals, agg_loss
from hpo.algorithms.kl import AdaptiveKLController, FixedKLController, get_kl_controller, kl_penalty
from hpo.algorithms.losses import (
    compute_policy_loss_cispo,
    compute_policy_loss_gspo,
    compute_policy_loss_vanilla,
    compute_value_loss,
    get_policy_loss_fn,
    register_policy_loss,
)
from hpo.algorithms.masked import masked_mean, masked_sum, masked_var, masked_whiten

__all__ = [
    "AdaptiveKLController",
    "AdvantageEstimator",
    "FixedKLController",
    "LossTotals",
    "agg_loss",
    "compute_bi_level_gae_advantage_return",
    "compute_gae_advantage_return",
    "compute_grpo_outcome_advantage",
    "compute_opo_outcome_advantage",
    "compute_policy_loss_cispo",
    "compute_policy_loss_gspo",
    "compute_policy_loss_vanilla",
    "compute_reinforce_baseline_outcome_advantage",
    "compute_reinforce_plus_plus_baseline_outcome_advantage",
    "compute_reinforce_plus_plus_outcome_advantage",
    "compute_remax_outcome_advantage",
    "compute_rloo_outcome_advantage",
    "compute_value_loss",
    "get_adv_estimator_fn",
    "get_kl_controller",
    "get_policy_loss_fn",
    "kl_penalty",
    "masked_mean",
    "masked_sum",
    "masked_var",
    "masked_whiten",
    "needs_only_totals",
    "register_adv_est",
    "register_policy_loss",
]
