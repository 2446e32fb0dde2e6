"""A token's distance from the teacher, and the loss that on-policy distillation makes of it."""

from typing import NamedTuple

import torch
from torch import Tensor

from hpo.algorithms.aggregation import LossTotals, agg_loss
from hpo.algorithms.kl import kl_penalty
from hpo.algorithms.losses import compute_policy_loss_vanilla
from hpo.config.distillation_schema import DistillationLossConfig


class TokenLosses(NamedTuple):
    losses: Tensor
    statistics: dict[str, Tensor]  # For each token too. Their means are logged.


def sampled_token_losses(student: Tensor, teacher: Tensor, settings: DistillationLossConfig) -> TokenLosses:
    """Estimate KL(student, teacher) from both models' log-probs of the sampled tokens."""
    losses = kl_penalty(student, teacher, settings.loss_mode)
    return TokenLosses(_clamped(losses, settings), {"abs_loss": losses.detach().abs()})


def top_k_losses(student: Tensor, teacher: Tensor, settings: DistillationLossConfig) -> TokenLosses:
    """Return the part of KL(teacher, student) that falls on the teacher's top tokens, whose log-probs come last."""
    masses = {"student_mass": student.detach().exp().sum(-1), "teacher_mass": teacher.exp().sum(-1)}
    if (floor := settings.log_prob_min_clamp) is not None:
        student, teacher = student.clamp(min=floor), teacher.clamp(min=floor)
    losses = (teacher.exp() * (teacher - student)).sum(-1).clamp(min=0)  # Without the tail it could be below 0.
    return TokenLosses(_clamped(losses, settings), masses)


def overlap_ratio(ours: Tensor, theirs: Tensor) -> Tensor:
    """Return the share of ids that two lists of distinct ids have in common, along the last dimension."""
    both = torch.cat([ours, theirs], dim=-1).sort().values
    return (both.diff() == 0).sum(-1) / ours.shape[-1]


def distillation_loss(
    losses: Tensor,
    policy: dict[str, Tensor],
    mode: str,
    settings: DistillationLossConfig,
    totals: LossTotals,
) -> tuple[Tensor, dict[str, float]]:
    """Aggregate the token losses, or use them as advantages. `policy` has the other tensors of a policy loss."""
    if not settings.use_policy_gradient:
        return agg_loss(losses, policy["response_mask"], mode, totals), {}
    arguments = {"advantages": -losses.detach(), **policy}
    loss, metrics = compute_policy_loss_vanilla(**arguments, loss_agg_mode=mode, config=settings, totals=totals)
    return loss, {name.replace("actor/", "distillation/"): value for name, value in metrics.items()}


def _clamped(losses: Tensor, settings: DistillationLossConfig) -> Tensor:
    cap = settings.loss_max_clamp
    return losses if cap is None else losses.clamp(-cap, cap)
