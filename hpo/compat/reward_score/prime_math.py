"""PRIME's interface, with math-verify's verdict."""

from typing import Any

from hpo.rewards.scorers import boxed, symbolic


def grade_answer(given_answer: str | None, ground_truth: str) -> bool:
    return given_answer is not None and bool(symbolic.score(f"\\boxed{{{given_answer}}}", ground_truth))


def compute_score(model_output: str, ground_truth: Any) -> tuple[bool, bool, str]:
    """Return whether the answer is right, whether it is boxed, and the answer."""
    box = boxed.last_boxed(model_output)
    return bool(symbolic.score(model_output, str(ground_truth))), box is not None, model_output if box is None else box
