"""The Geometry3K scorer: 0.9 for the right boxed answer, and 0.1 for reasoning in tags before a box."""

from hpo.rewards.scorers import boxed, symbolic

_FOR_FORMAT = 0.1


def score(solution: str, truth: str) -> float:
    answer = boxed.last_boxed(solution)
    is_right = answer is not None and (boxed.score(solution, truth) or symbolic.score(f"\\boxed{{{answer}}}", truth))
    after_box = solution.partition("</think>")[2].partition("\\boxed{")[2]
    return (1 - _FOR_FORMAT) * is_right + _FOR_FORMAT * (solution.startswith("<think>") and "}" in after_box)
