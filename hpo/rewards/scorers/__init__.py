"""The default scorers, chosen by a row's `data_source`. They keep verl's rules, but compare numbers by value."""

from collections.abc import Callable
from functools import partial
from typing import Any

from hpo.errors import DataError
from hpo.rewards.scorers import boxed, dapo, exact_match, geometry, numbers, programs, symbolic
from hpo.sandbox import Sandbox

Scorer = Callable[[str, Any], Any]

_BY_NAME: dict[str, Scorer] = {
    "openai/gsm8k": numbers.gsm8k_score,
    "lighteval/MATH": boxed.score,
    "DigitalLearningGmbH/MATH-lighteval": boxed.score,
    "HuggingFaceH4/MATH-500": boxed.score,
    "math_dapo": dapo.score,
    "math": dapo.score,
    "math_dapo_reasoning": dapo.score,
    "hiyouga/geometry3k": geometry.score,
    "hpo/addition": numbers.last_number_score,
    "hpo/dots": numbers.last_number_score,
}
_BY_PREFIX: dict[str, Scorer] = {
    "aime": dapo.score,
    "numina_": symbolic.score,
    exact_match.SOURCE_PREFIX: exact_match.score,
}


def scorer_for(data_source: str, sandbox: Sandbox | None = None) -> Scorer:
    if data_source in programs.DATA_SOURCES:
        (sandbox := sandbox or Sandbox()).require(f"The scorer for the data_source {data_source}")
        return partial(programs.score, sandbox=sandbox)
    by_prefix = (scorer for prefix, scorer in _BY_PREFIX.items() if data_source.startswith(prefix))
    scorer = _BY_NAME.get(data_source) or next(by_prefix, None)
    if scorer is None:
        known = ", ".join([*_BY_NAME, *programs.DATA_SOURCES, *(f"{prefix}*" for prefix in _BY_PREFIX)])
        raise DataError(
            f"There is no default scorer for the data_source {data_source!r}. Known: {known}. "
            "For any other, set custom_reward_function.path."
        )
    if scorer in (symbolic.score, geometry.score):
        symbolic.require_math_verify()
    return scorer


def default_compute_score(
    data_source: str, solution_str: str, ground_truth: Any, extra_info: Any = None, sandbox: Sandbox | None = None
) -> Any:
    if data_source in programs.DATA_SOURCES or data_source.startswith(exact_match.SOURCE_PREFIX):
        return scorer_for(data_source, sandbox)(solution_str, ground_truth)
    if isinstance(ground_truth, float) and ground_truth.is_integer():
        ground_truth = int(ground_truth)  # pandas stores 12 as 12.0 if its column holds a single fraction.
    return scorer_for(data_source)(solution_str, str(ground_truth))
