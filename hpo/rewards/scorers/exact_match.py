"""Search-R1's scorer: the last `<answer>` block against a list of accepted answers, normalised as in SQuAD."""

import re
import string
from collections.abc import Mapping
from typing import Any

from hpo.errors import DataError

SOURCE_PREFIX = "searchR1_"
_MOST_TAGS = 10  # A response with more of either tag is guessing, and gets a quarter of the score.


def score(solution: str, truth: Any) -> float:
    answer = last_answer(solution)
    if answer is None or normalise(answer) not in map(normalise, accepted_answers(truth)):
        return 0.0
    return 0.25 if max(solution.count("<answer>"), solution.count("</answer>")) > _MOST_TAGS else 1.0


def accepted_answers(truth: Any) -> list[str]:
    answers = truth.get("target") if isinstance(truth, Mapping) else truth
    answers = [answers] if isinstance(answers, str) else [] if answers is None else answers
    if not hasattr(answers, "__len__") or not len(answers) or not all(isinstance(each, str) for each in answers):
        raise DataError(f"the ground truth must list the accepted answers under `target`, and is {truth!r:.60}.")
    return list(answers)


def last_answer(solution: str) -> str | None:
    blocks = (part.partition("<answer>") for part in reversed(solution.split("</answer>")[:-1]))
    return next((answer.strip() for _, opening, answer in blocks if opening), None)


def normalise(answer: str) -> str:
    bare = answer.lower().translate(str.maketrans("", "", string.punctuation))
    return " ".join(re.sub(r"\b(?:an?|the)\b", " ", bare).split())
