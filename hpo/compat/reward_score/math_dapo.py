"""DAPO's scorer."""

from typing import Any

from hpo.compat.reward_score.math_reward import last_boxed_only_string, remove_boxed
from hpo.rewards.scorers import boxed, dapo
from hpo.rewards.scorers.numbers import canonical

__all__ = [
    "compute_score",
    "is_correct_strict_box",
    "last_boxed_only_string",
    "normalize_final_answer",
    "remove_boxed",
    "verify",
]

normalize_final_answer = dapo.normalise


def compute_score(solution_str: str, ground_truth: Any, strict_box_verify: bool = False) -> dict[str, Any]:
    """With `strict_box_verify`, only a box in the last 100 characters counts."""
    if not strict_box_verify:
        return dapo.score(solution_str, str(ground_truth))
    box = boxed.last_boxed(solution_str[-100:])
    is_right = box is not None and canonical(box) == canonical(str(ground_truth))
    return {"score": 1.0 if is_right else -1.0, "acc": is_right, "pred": box}


def verify(solution_str: str, answer: Any, strict_box_verify: bool = False) -> tuple[bool, str | None]:
    result = compute_score(solution_str, answer, strict_box_verify)
    return result["acc"], result["pred"]


def is_correct_strict_box(pred: str, gt: Any) -> tuple[int, str | None]:
    result = compute_score(pred, gt, strict_box_verify=True)
    return int(result["score"]), result["pred"]
