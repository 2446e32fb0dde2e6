"""Symbolic equivalence, by math-verify."""

import warnings
from typing import Any

from hpo.errors import RewardError
from hpo.rewards.functions import NoVerdictWarning
from hpo.rewards.scorers import symbolic


def compute_score(
    model_output: str, ground_truth: Any, timeout_score: float | None = None, timeout: float = 30.0
) -> float:
    """A timeout is a failed reward, unless `timeout_score` gives it a score. It comes after hpo's own 5 s a formula."""
    if timeout_score is None:
        return symbolic.score(model_output, str(ground_truth))
    with warnings.catch_warnings(action="error", category=NoVerdictWarning):
        try:
            return symbolic.score(model_output, str(ground_truth))
        except (NoVerdictWarning, RewardError) as error:
            if "timed out" not in str(error):
                raise
            return timeout_score
