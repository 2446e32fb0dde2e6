"""GSM8K's scorer."""

import re
from typing import Any

from hpo.rewards.scorers.numbers import canonical, marked_number


def extract_solution(solution_str: str, method: str = "strict") -> str | None:
    """Return the last number after `####`, or with the method flexible the last number of any kind."""
    if method not in ("strict", "flexible"):
        raise ValueError(f"The method must be strict or flexible, not {method!r}")
    if method == "strict":
        return marked_number(solution_str)
    return next((each for each in reversed(re.findall(r"-?[0-9.,]+", solution_str[-300:])) if each != "."), None)


def compute_score(
    solution_str: str, ground_truth: Any, method: str = "strict", format_score: float = 0.0, score: float = 1.0
) -> float:
    if (answer := extract_solution(solution_str, method)) is None:
        return 0.0
    return score if canonical(answer) == canonical(str(ground_truth)) else format_score
