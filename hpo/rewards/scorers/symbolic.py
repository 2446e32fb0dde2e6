"""Symbolic equivalence of the final answer, by math-verify.

Its patterns are not linear in the response. It gives up on one after 5 seconds, which then has no answer and scores 0.
"""

import importlib.util
import logging
from typing import Any

from hpo.errors import ConfigError, import_extra, missing_extra

_EXTRA = ("math_verify", "math", "Comparing answers symbolically")


def _shorten(record: logging.LogRecord) -> bool:
    """On giving up, math-verify logs the whole response, control characters and all."""
    record.msg, record.args = f"math-verify: {record.getMessage()!r:.120}", None
    return True


logging.getLogger("math_verify.parser").addFilter(_shorten)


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
