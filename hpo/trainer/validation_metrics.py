"""verl's validation metrics, and pass@k."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from statistics import NormalDist
from typing import Any

import numpy as np

from hpo.batch.extras import ACCURACY, numeric_extras
from hpo.tracking.logger import Metrics

_BOOTSTRAP_DRAWS = 1000
Samples = Sequence[dict[str, Any]]


def validation_metrics(
    sources: Sequence[str], prompts: Sequence[Samples], n: int, greedy: bool = False, confidence: float | None = None
) -> Metrics:
    """Return, for each source, means over its prompts.

    A prompt is all its samples, each a `reward` and the extras. One that failed has no reward. `greedy` samples are not
    independent tries, so they get no statistics of k tries. With `confidence`, the headline figures get intervals.
    """
    by_source = defaultdict[str, list[Samples]](list)
    for source, samples in zip(sources, prompts, strict=True):
        if samples:
            by_source[source].append(samples)
    return {
        f"{section}/{source}/{name}": value
        for source, own in by_source.items()
        for section, name, value in _of_source(own, n, greedy, confidence)
    }


def _of_source(
    prompts: Sequence[Samples], n: int, greedy: bool, confidence: float | None
) -> Iterator[tuple[str, str, float]]:
    everything = [sample for samples in prompts for sample in samples]
    columns = {"reward": np.full(len(everything), np.nan)} | numeric_extras(everything)
    core, ends = ACCURACY if ACCURACY in columns else "reward", list(accumulate(map(len, prompts)))[:-1]
    answers = np.split(_answer_numbers(everything), ends) if any("pred" in each for each in everything) else None
    headlines = (f"mean@{n}", f"best@{n}", f"maj@{n}")
    for variable, column in columns.items():
        is_missing = np.isnan(column)
        if is_missing.any():
            yield "val-core" if variable == core else "val-aux", f"{variable}/missing_samples", int(is_missing.sum())
        if variable in (ACCURACY, "reward"):  # Leaving out the samples that went wrong would flatter the model.
            if is_missing.any() and not is_missing.all():
                yield "val-aux", f"{variable}/mean_without_missing", float(column[~is_missing].mean())
            column = np.where(is_missing, column[~is_missing].min(initial=0), column)
        by_statistic = defaultdict[str, list[float]](list)
        for number, values in enumerate(np.split(column, ends)):
            if (has_value := ~np.isnan(values)).any():
                votes = answers[number][has_value] if answers else None
                for statistic, value in _statistics(values[has_value], votes, n, greedy).items():
                    by_statistic[statistic].append(value)
        for statistic, by_prompt in by_statistic.items():
            is_pass_rate = statistic.startswith("pass@")
            if variable == core and (is_pass_rate or statistic.partition("/")[0] in headlines):
                yield "val-core", f"{variable}/{statistic}", float(np.mean(by_prompt))
                if confidence and not statistic.endswith("/std"):
                    for side, bound in zip(("low", "high"), interval(by_prompt, confidence), strict=True):
                        yield "val-aux", f"{variable}/{statistic}/ci_{side}", bound
            elif not is_pass_rate:
                yield "val-aux", f"{variable}/{statistic}", float(np.mean(by_prompt))


def interval(by_prompt: Sequence[float], confidence: float) -> tuple[float, float]:
    """Return an interval for the mean over all such prompts, since the samples of one prompt are not independent.

    It is the bootstrap's, but Wilson's if each value is 0 or 1, since the bootstrap would be sure of a mean of 0.
    """
    values, tail = np.asarray(by_prompt), (1 - confidence) / 2
    if np.isin(values, (0, 1)).all():
        mean, spread = float(values.mean()), NormalDist().inv_cdf(tail) ** 2 / len(values)
        centre, reach = mean + spread / 2, math.sqrt(spread * (mean * (1 - mean) + spread / 4))
        return max((centre - reach) / (1 + spread), 0.0), min((centre + reach) / (1 + spread), 1.0)
    draw = np.random.default_rng(0)
    means = [draw.choice(values, len(values)).mean() for _ in range(2 * _BOOTSTRAP_DRAWS)]
    return float(np.quantile(means, tail)), float(np.quantile(means, 1 - tail))


def _answer_numbers(samples: Samples) -> np.ndarray:
    """Number the distinct values of `pred` from 1. A sample without one gets 0."""
    numbers: dict[str, int] = {}
    return np.array([numbers.setdefault(str(s["pred"]), len(numbers) + 1) if "pred" in s else 0 for s in samples])


def _statistics(values: np.ndarray, answers: np.ndarray | None, n: int, greedy: bool) -> Metrics:
    statistics = {f"mean@{n}": float(values.mean())}
    if n == 1:
        return statistics
    statistics |= {f"std@{n}": float(values.std()), "pass@1": pass_at_k(values, 1)}
    ascending = np.sort(values)
    for k in [] if greedy else [*(2**power for power in range(1, (n - 1).bit_length())), n]:
        statistics[f"pass@{k}"] = pass_at_k(values, k)
        estimates = {"best": _last_of_draws(ascending, k), "worst": _last_of_draws(ascending[::-1], k)}
        if answers is not None:
            estimates["maj"] = _majority_of_draws(values, answers, k)
        for name, (mean, std) in estimates.items():
            statistics |= {f"{name}@{k}/mean": mean, f"{name}@{k}/std": std}
    return statistics


def pass_at_k(values: np.ndarray, k: int) -> float:
    """The chance that k of these samples include one with a value of at least 1 (Chen et al., 2021)."""
    k = min(k, len(values))  # Not every sample reports every extra.
    return 1 - math.comb(int((values < 1).sum()), k) / math.comb(len(values), k)


def _last_of_draws(ordered: np.ndarray, k: int) -> tuple[float, float]:
    """Mean and deviation of the latest in this order among k draws with replacement: the bootstrap, exactly."""
    chances = np.diff(np.linspace(0, 1, len(ordered) + 1) ** k)
    mean = float(chances @ ordered)
    return mean, math.sqrt(chances @ (ordered - mean) ** 2)


def _majority_of_draws(values: np.ndarray, answers: np.ndarray, k: int) -> tuple[float, float]:
    """Mean and deviation of the value of the commonest answer among k draws.

    The first drawn wins a tie. A sample whose answer is 0 has none, and wins only among its like.
    """
    draws = np.random.default_rng(0).integers(len(values), size=(_BOOTSTRAP_DRAWS, k))
    elections = np.arange(_BOOTSTRAP_DRAWS)
    # Each election has its own range of counters, so that one call counts them all.
    counters = np.unique(answers, return_inverse=True)[1][draws] + elections[:, None] * len(values)
    votes = np.bincount(counters.ravel())[counters] * (answers > 0)[draws]
    winners = values[draws[elections, votes.argmax(-1)]]
    return float(winners.mean()), float(winners.std())
