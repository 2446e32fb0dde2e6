"""Correcting for samples that come from another policy than the one being updated: a stale or a less precise one."""

from typing import NamedTuple

import torch
from torch import Tensor

from hpo.algorithms.masked import masked_mean, masked_sum
from hpo.config.correction import RolloutCorrectionConfig

_LOG_BOUND = 20  # Keeps every exponential finite.


class Correction(NamedTuple):
    weights: Tensor  # Of each token's policy loss.
    kept: Tensor  # The mask, without what the rejection rules took out.


def rollout_correction(log_ratio: Tensor, mask: Tensor, settings: RolloutCorrectionConfig) -> Correction:
    """`log_ratio` is log w, the trainer's log-prob less the engine's, as [sequences, tokens]. A NaN counts as 0."""
    mask = mask.bool()
    log_ratio = torch.where(mask, log_ratio.detach().double().nan_to_num(), 0)
    kept = mask.clone()
    for rule, (low, high) in settings.rules.items():
        statistic = _statistic(rule, log_ratio, mask)
        kept &= (low <= statistic) & (statistic <= high)
    return Correction((_weights(log_ratio, mask, settings) * mask).float(), kept)


def _ratio(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-_LOG_BOUND, _LOG_BOUND).exp()


def _weights(log_ratio: Tensor, mask: Tensor, settings: RolloutCorrectionConfig) -> Tensor:
    if settings.level is None:
        return torch.ones_like(log_ratio)
    by_sequence, (low, high) = settings.level == "sequence", settings.bounds
    weights = _ratio(log_ratio.sum(-1, keepdim=True) if by_sequence else log_ratio)
    if settings.form == "tis":
        weights = weights.clamp(low, high)
    else:
        judged = weights if settings.form == "icepop" else _ratio(masked_mean(log_ratio, mask, axis=-1)[:, None])
        weights = weights * ((low <= judged) & (judged <= high))
    if settings.rollout_is_batch_normalize:
        mean = masked_mean(weights, mask.any(-1, keepdim=True) if by_sequence else mask)
        weights = weights / torch.where(mean > 0, mean, 1)
    return weights


def _statistic(rule: str, log_ratio: Tensor, mask: Tensor) -> Tensor:
    span, _, estimator = rule.rpartition("_")
    bounded = log_ratio.clamp(-_LOG_BOUND, _LOG_BOUND)
    tokens = {"k1": -bounded, "k2": bounded.square() / 2, "k3": bounded.expm1() - bounded}[estimator]
    if span == "token":
        return tokens
    if span == "seq_max":
        return tokens.amax(-1, keepdim=True)  # These two estimators are 0 under the mask, and never below.
    return (masked_sum if span == "seq_sum" else masked_mean)(tokens, mask, axis=-1)[:, None]


def correction_metrics(log_ratio: Tensor, mask: Tensor, correction: Correction) -> dict[str, float]:
    mask = mask.bool() & ~log_ratio.isnan()
    ratios, weights = _ratio(log_ratio.double())[mask], (correction.weights * correction.kept).double()[mask]
    metrics = {
        "ratio_mean": ratios.mean(),
        "ratio_min": ratios.min(),
        "ratio_max": ratios.max(),
        "kl": -log_ratio.double()[mask].mean(),
        "masked_fraction": (weights == 0).double().mean(),
        "rollout_rs_masked_fraction": (~correction.kept)[mask].double().mean(),
        "rollout_is_mean": weights.mean(),
        "rollout_is_eff_sample_size": weights.mean().square() / weights.square().mean().clamp(min=1e-300),
    }
    return {f"rollout_corr/{name}": value.item() for name, value in metrics.items()}
