"""Symbolic equivalence of the final answer, by math-verify."""

import importlib.util
from typing import Any

from hpo.errors import ConfigError, import_extra, missing_extra

_EXTRA = ("math_verify", "math", "Comparing answers symbolically")


def require_math_verify() -> None:
    if importlib.util.find_spec("math_verify") is None:
        raise ConfigError(missing_extra(*_EXTRA))


def score(solution: str, truth: str) -> float:
    math_verify = import_extra(*_EXTRA)
    expected = math_verify.parse(truth if "\\boxed" in truth else f"\\boxed{{{truth.strip('$ ')}}}")
    if not expected:
        raise ValueError(f"math-verify cannot read the ground truth {truth!r}")
    return float(math_verify.verify(expected, math_verify.parse(solution)))


def compute_score(data_source: str, solution_str: str, ground_truth: Any, extra_info: Any = None) -> float:
    """For any source: `custom_reward_function.path=hpo.rewards.scorers.symbolic`."""
    return score(solution_str, str(ground_truth))
