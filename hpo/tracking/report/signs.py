"""The usual ways in which a run goes wrong, as its metrics show them."""

import math
from collections.abc import Mapping
from statistics import fmean
from typing import Any

_LEAST_STEPS = 6  # A shorter run has no trend.
_THRESHOLD_KEY = "actor_rollout_ref.rollout.logprob_diff_warning"


def warning_signs(table: Mapping[int, Mapping[str, Any]], config: Mapping[str, str]) -> list[str]:
    """Return a few sentences for each sign. They compare the first fifth of the run with the last."""
    signs, is_rl = [], any("actor/grad_norm" in row for row in table.values())
    first, last = _start_and_end(table, "actor/entropy")
    if is_rl and last < min(first / 5, 0.1):
        signs.append(
            f"Entropy has collapsed, from {first:.2g} to {last:.2g}, so a prompt's samples hardly differ. Unless the "
            "task is solved, lower the learning rate, or raise clip_ratio_high or entropy_coeff."
        )
    first, last = _start_and_end(table, "response_length/clip_ratio")
    if last > first + 0.1:
        signs.append(
            f"Truncation is rising: {last:.0%} of the responses reach the length limit, up from {first:.0%}. Read "
            "them for loops, and if there are none, raise data.max_response_length."
        )
    _, last = _start_and_end(table, "training/equal_group_ratio")
    if last > 0.7:
        signs.append(
            f"Most groups give no signal: in {last:.0%} of them every sample scores the same. The prompts are too easy "
            "or too hard for the model. Change them, or raise rollout.n."
        )
    first, last = _start_and_end(table, "rollout/logprob_diff_mean")
    if last > _threshold(config) or last > max(10 * first, 1e-3):
        signs.append(
            f"The engine has drifted from the trainer: their log-probs differ by {last:.2g} on average, and by "
            f"{first:.2g} at the start. The updates are off-policy. Run hpo check, or set algorithm.rollout_correction."
        )
    return signs


def _start_and_end(table: Mapping[int, Mapping[str, Any]], name: str) -> tuple[float, float]:
    """Return NaN for too few values, since no comparison with it holds."""
    logged = (table[step].get(name) for step in sorted(table))
    values = [each for each in logged if isinstance(each, int | float) and abs(each) < 1e30]
    if len(values) < _LEAST_STEPS:
        return math.nan, math.nan
    window = max(len(values) // 5, 3)
    return fmean(values[:window]), fmean(values[-window:])


def _threshold(config: Mapping[str, str]) -> float:
    try:
        return float(config[_THRESHOLD_KEY])
    except (KeyError, ValueError):
        return 0.05  # What rounding to bf16 can explain.
