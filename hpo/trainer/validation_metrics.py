"""verl's validation metrics, and pass@k."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from hpo.tracking.logger import Metrics

_BOOTSTRAP_DRAWS = 1000


def validation_metrics(sources: Sequence[str], prompts: Sequence[Sequence[dict[str, Any]]], n: int) -> Metrics:
    """For each source, means over its prompts. A prompt is its scored samples, each a `reward` and the extras."""
    by_name = defaultdict[tuple[str, str, str], list[float]](list)
    for source, samples in zip(sources, prompts, strict=True):
        for variable in dict.fromkeys(name for sample in samples for name in sample):
            having = [sample for sample in samples if isinstance(sample.get(variable), int | float)]
            if having:
                values = np.array([sample[variable] for sample in having], dtype=np.float64)
                answers = [str(sample["pred"]) for sample in having] if all("pred" in s for s in having) else None
                for statistic, value in _statistics(values, answers, n).items():
                    by_name[source, variable, statistic].append(value)
    with_accuracy = {source for source, variable, _ in by_name if variable == "acc"}
    metrics = {}
    for (source, variable, statistic), by_prompt in by_name.items():
        is_core_variable = variable == ("acc" if source in with_accuracy else "reward")
        is_pass_rate = statistic.startswith("pass@")
        if is_core_variable or not is_pass_rate:
            is_headline = is_pass_rate or statistic.partition("/")[0] in (f"mean@{n}", f"best@{n}", f"maj@{n}")
            section = "val-core" if is_core_variable and is_headline else "val-aux"
            metrics[f"{section}/{source}/{variable}/{statistic}"] = fmean(by_prompt)
    return metrics


def _statistics(values: np.ndarray, answers: list[str] | None, n: int) -> Metrics:
    statistics = {f"mean@{n}": float(values.mean())}
    if n == 1:
        return statistics
    statistics |= {f"std@{n}": float(values.std()), "pass@1": pass_at_k(values, 1)}
    ascending = np.sort(values)
    for k in [*(2**power for power in range(1, (n - 1).bit_length())), n]:
        statistics[f"pass@{k}"] = pass_at_k(values, k)
        estimates = {"best": _last_of_draws(ascending, k), "worst": _last_of_draws(ascending[::-1], k)}
        if answers is not None:
            estimates["maj"] = _majority_of_draws(values, answers, k)
        for name, (mean, std) in estimates.items():
            statistics |= {f"{name}@{k}/mean": mean, f"{name}@{k}/std": std}
    return statistics


def pass_at_k(values: np.ndarray, k: int) -> float:
    """The chance that k of these samples include one with a value of at least 1 (Chen et al., 2021)."""
    k = min(k, len(values))  # Failed samples may have left fewer than k.
    return 1 - math.comb(int((values < 1).sum()), k) / math.comb(len(values), k)


def _last_of_draws(ordered: np.ndarray, k: int) -> tuple[float, float]:
    """Mean and deviation of the latest in this order among k draws with replacement: the bootstrap, exactly."""
    chances = np.diff(np.linspace(0, 1, len(ordered) + 1) ** k)
    mean = float(chances @ ordered)
    return mean, math.sqrt(chances @ (ordered - mean) ** 2)


def _majority_of_draws(values: np.ndarray, answers: list[str], k: int) -> tuple[float, float]:
    """Mean and deviation of the value of the commonest answer among k draws. The first drawn wins a tie."""
    draws = np.random.default_rng(0).integers(len(values), size=(_BOOTSTRAP_DRAWS, k))
    drawn = np.unique(answers, return_inverse=True)[1][draws]
    votes = (drawn[:, :, None] == drawn[:, None, :]).sum(-1)
    winners = values[draws[np.arange(_BOOTSTRAP_DRAWS), votes.argmax(-1)]]
    return float(winners.mean()), float(winners.std())
