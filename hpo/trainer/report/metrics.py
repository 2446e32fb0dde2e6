"""The metrics of a training step, under verl's names."""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean
from typing import Any

import numpy as np

from hpo.agents import StopReason
from hpo.batch.batch import Batch
from hpo.batch.episodes import Episodes
from hpo.batch.extras import ACCURACY, numeric_extras
from hpo.batch.groups import Sample
from hpo.tracking.logger import Metrics


@contextmanager
def timed(metrics: Metrics, phase: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    name = f"timing_s/{phase}"
    metrics[name] = metrics.get(name, 0.0) + time.perf_counter() - start


class _Summary:
    """Statistics of values that come a block at a time."""

    def __init__(self, blocks: Iterable[np.ndarray]) -> None:
        self.count, self._total, self.max, self.min = 0, 0.0, -math.inf, math.inf
        for block in filter(len, blocks):
            self.count, self._total = self.count + len(block), self._total + float(block.sum(dtype=np.float64))
            self.max, self.min = float(np.maximum(self.max, block.max())), float(np.minimum(self.min, block.min()))

    @classmethod
    def of(cls, batch: Batch, column: str) -> "_Summary":
        return cls(values for (values,) in batch.trained_blocks(column))

    @property
    def mean(self) -> float:
        return self._total / self.count if self.count else math.nan

    def named(self, name: str) -> Metrics:
        return {f"{name}/mean": self.mean, f"{name}/max": self.max, f"{name}/min": self.min}


def _spread(name: str, values: Any) -> Metrics:
    return _Summary([np.asarray(values, np.float64)]).named(name)


def sample_metrics(samples: Sequence[Sample], max_prompt_length: int) -> Metrics:
    trajectories = [sample.trajectory for sample in samples]
    scores = [sample.score for sample in samples if not sample.is_unscored]
    prompt_lengths = [len(each.rows[0].prompt_ids) for each in trajectories]
    metrics = {
        **(_spread("critic/score", scores) if scores else {}),
        **_spread("response_length", [each.length_with() for each in trajectories]),
        "response_length/clip_ratio": fmean(
            each.stop_reason is StopReason.LENGTH or each.limit == "length" for each in trajectories
        ),
        **_spread("episode/turns", [len(each.turns) for each in trajectories]),
        "episode/rows/mean": fmean(len(each.rows) for each in trajectories),
        "episode/limit_ratio": fmean(each.limit is not None for each in trajectories),
        **_spread("prompt_length", prompt_lengths),
        "prompt_length/clip_ratio": fmean(length >= max_prompt_length for length in prompt_lengths),
        "perf/total_num_tokens": sum(len(row) for sample in samples for row in sample.trajectory.rows),
    }
    for name, values in numeric_extras([sample.extras for sample in samples]).items():
        if (is_missing := np.isnan(values)).any():
            metrics[f"reward/{name}/missing_samples"] = int(is_missing.sum())
        metrics |= _spread(f"reward/{name}", np.nan_to_num(values) if name == ACCURACY else values[~is_missing])
    return metrics


def batch_metrics(batch: Batch, version: int) -> Metrics:
    """Return the statistics of the batch's columns. `version` is that of the weights which are about to be updated."""
    ages = _Summary(version - each[each >= 0] for (each,) in batch.trained_blocks(Batch.versions))
    metrics = {"rollout/staleness_max": int(ages.max), "rollout/staleness_mean": ages.mean}
    if not batch.has(Batch.advantages):
        return metrics
    advantages = _Summary.of(batch, Batch.advantages)
    returns = advantages if batch.returns is batch.advantages else _Summary.of(batch, Batch.returns)
    metrics |= {
        **_spread("critic/rewards", Episodes(batch).totals(batch.token_level_rewards).numpy()),
        **advantages.named("critic/advantages"),
        **returns.named("critic/returns"),
    }
    if batch.has(Batch.ref_log_prob):
        metrics["rollout/ref_log_prob"] = _Summary.of(batch, Batch.ref_log_prob).mean
    if batch.has(Batch.values):
        values, targets = batch.trained_values(Batch.values), batch.trained_values(Batch.returns)
        metrics |= _Summary([values]).named("critic/values")
        metrics["critic/vf_explained_var"] = float(1 - (targets - values).var() / (targets.var() + 1e-5))
    return metrics


def policy_metrics(rows: Batch, version: int, excess: float = 0.0) -> Metrics:
    """Return the policy's metrics, from the trainer's `log_probs` and `entropy` under the weights of `version`."""
    metrics = {"actor/entropy": _Summary.of(rows, Batch.entropy).mean}
    metrics["rollout/old_log_prob"] = _Summary.of(rows, Batch.log_probs).mean
    return metrics | engine_gap_metrics(rows, version, excess)


def engine_gap_metrics(rows: Batch, version: int, excess: float = 0.0) -> Metrics:
    """Compare the engine's log-probs with the trainer's, on the tokens that the weights of `version` sampled.

    An engine's log-prob that is above the trainer's by no more than `excess` counts as equal.
    """
    blocks = rows.trained_blocks(Batch.versions, Batch.rollout_log_probs, Batch.log_probs)
    above = ((engine - trainer)[versions == version] for versions, engine, trainer in blocks)
    gap = _Summary(np.abs(each - each.clip(0, excess) if excess else each) for each in above)
    if not gap.count:
        return {}
    return {
        "rollout/logprob_diff_max": gap.max,
        "rollout/logprob_diff_mean": gap.mean,
        "rollout/logprob_diff_tokens": gap.count,
    }
