"""Estimators of the KL divergence from the reference policy, and the coefficient that weighs it in the reward."""

from typing import Any

import torch
from torch import Tensor

from hpo.registry import KL_ESTIMATORS


def kl_penalty(logprob: Tensor, ref_logprob: Tensor, kl_penalty: str) -> Tensor:
    """Estimate KL(policy, reference) at each sampled token. With a + after its name, it has k2's unbiased gradient."""
    log_ratio = logprob - ref_logprob
    if not kl_penalty.endswith("+"):
        return _estimate(log_ratio, kl_penalty)
    k2 = _estimate(log_ratio, "k2")
    return _estimate(log_ratio.detach(), kl_penalty.removesuffix("+")) + (k2 - k2.detach())


def _estimate(log_ratio: Tensor, name: str) -> Tensor:
    match name:
        case "kl" | "k1":
            return log_ratio
        case "abs":
            return log_ratio.abs()
        case "mse" | "k2":
            return 0.5 * log_ratio.square()
        case "k2_capped":
            return (0.5 * log_ratio.square()).clamp(max=10)
        case "low_var_kl" | "k3":
            inverse = (-log_ratio).clamp(-20, 20)
            return (torch.expm1(inverse) - inverse).clamp(-10, 10)
    raise ValueError(f"Unknown KL estimator {name!r}. Known: {', '.join(KL_ESTIMATORS)}")


class FixedKLController:
    def __init__(self, kl_coef: float) -> None:
        self.value = kl_coef

    def update(self, current_kl: float, n_steps: int) -> None:
        """Leave the coefficient as it is."""


class AdaptiveKLController:
    """A controller that adjusts the KL coefficient so that the KL approaches a target (Ziegler et al., 2019)."""

    def __init__(self, init_kl_coef: float, target_kl: float, horizon: float) -> None:
        self.value = init_kl_coef
        self.target = target_kl
        self.horizon = horizon

    def update(self, current_kl: float, n_steps: int) -> None:
        error = min(max(current_kl / self.target - 1, -0.2), 0.2)
        self.value *= 1 + error * n_steps / self.horizon


def get_kl_controller(kl_ctrl: Any) -> FixedKLController | AdaptiveKLController:
    if kl_ctrl.type == "fixed":
        return FixedKLController(kl_ctrl.kl_coef)
    if kl_ctrl.type == "adaptive":
        return AdaptiveKLController(kl_ctrl.kl_coef, kl_ctrl.target_kl, kl_ctrl.horizon)
    raise ValueError(f"Unknown kl_ctrl.type {kl_ctrl.type!r}. Known: fixed, adaptive")
