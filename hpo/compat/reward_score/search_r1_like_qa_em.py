"""Search-R1's scorers. As in verl, `method` changes nothing."""

from typing import Any

from hpo.rewards.scorers import exact_match

extract_solution, normalize_answer = exact_match.last_answer, exact_match.normalise


def em_check(prediction: str, golden_answers: Any) -> int:
    return int(normalize_answer(prediction) in map(normalize_answer, exact_match.accepted_answers(golden_answers)))


def subem_check(prediction: str, golden_answers: Any) -> int:
    said = normalize_answer(prediction)
    return int(any(normalize_answer(each) in said for each in exact_match.accepted_answers(golden_answers)))


def compute_score(
    solution_str: str, ground_truth: Any, method: str = "strict", format_score: float = 0.0, score: float = 1.0
) -> float:
    if extract_solution(solution_str) is None:
        return 0.0
    return score * share if (share := exact_match.score(solution_str, ground_truth)) else format_score


def compute_score_subem(
    solution_str: str, ground_truth: Any, method: str = "strict", format_score: float = 0.0, score: float = 1.0
) -> float:
    if (answer := extract_solution(solution_str)) is None:
        return 0.0
    return score if subem_check(answer, ground_truth) else format_score
