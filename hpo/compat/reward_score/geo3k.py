"""Geometry3K's scorer."""

from hpo.rewards.scorers.geometry import accuracy, format_reward


def acc_reward(predict_str: str, ground_truth: str, use_boxed: bool = True) -> float:
    return accuracy(predict_str if use_boxed else f"\\boxed{{{predict_str}}}", ground_truth)


def compute_score(predict_str: str, ground_truth: str, use_boxed: bool = True, format_score: float = 0.1) -> float:
    right = acc_reward(predict_str, ground_truth, use_boxed)
    return (1 - format_score) * right + format_score * format_reward(predict_str)
