"""The Geometry3K scorer: 0.9 for the right boxed answer, and 0.1 for reasoning in tags before a box."""

from hpo.rewards.scorers import boxed, symbolic

_FOR_FORMAT = 0.1


def score(solution: str, truth: str) -> float:
    return (1 - _FOR_FORMAT) * accuracy(solution, truth) + _FOR_FORMAT * format_reward(solution)


def accuracy(solution: str, truth: str) -> float:
    answer = boxed.last_boxed(solution)
    return 0.0 if answer is None else boxed.score(solution, truth) or symbolic.score(f"\\boxed{{{answer}}}", truth)


def format_reward(solution: str) -> float:
    after_box = solution.partition("</think>")[2].partition("\\boxed{")[2]
    return float(solution.startswith("<think>") and "}" in after_box)
