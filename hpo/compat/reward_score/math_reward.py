"""MATH's scorer."""

from typing import Any

from hpo.rewards.scorers import boxed

strip_string = boxed.normalise


def compute_score(solution_str: str, ground_truth: Any) -> float:
    return boxed.score(solution_str, str(ground_truth))


def is_equiv(str1: str | None, str2: str | None, verbose: bool = False) -> bool:
    return str1 == str2 if str1 is None or str2 is None else strip_string(str1) == strip_string(str2)


def last_boxed_only_string(string: str) -> str | None:
    return None if (content := boxed.last_boxed(string)) is None else f"\\boxed{{{content}}}"


def remove_boxed(s: str) -> str:
    if not s.startswith("\\boxed"):
        raise ValueError(f"{s!r:.60} is not a box")
    return s.removeprefix("\\boxed ") if s.startswith("\\boxed ") else s.removeprefix("\\boxed{").removesuffix("}")
