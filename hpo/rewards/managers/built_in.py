"""The `naive`, `prime` and `batch` managers, which decode the responses and hand them to a reward function."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch

from hpo.protocol import DataProto
from hpo.rewards.functions import Failure, RewardFunction
from hpo.rewards.managers.abstract import AbstractRewardManager, register
from hpo.rewards.scorers import default_compute_score

logger = logging.getLogger(__name__)

_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")


@register("naive")
class NaiveRewardManager(AbstractRewardManager):
    """Calls the function once for each response, and puts the score on its last token."""

    scope = "group"
    only_calls_function = True
    reads_only_responses = True
    argument_names: tuple[str, ...] = _ARGUMENTS
    calls_by_position = False

    def __init__(
        self,
        tokenizer: Any,
        num_examine: int = 0,
        compute_score: Callable[..., Any] | None = None,
        reward_fn_key: str = "data_source",
    ) -> None:
        self.tokenizer = tokenizer
        self.num_examine = num_examine
        self.compute_score: Callable[..., Any] = compute_score or default_compute_score
        self.reward_fn_key = reward_fn_key

    def __call__(self, data: DataProto, return_dict: bool = False) -> Any:
        if (given := self._extract_reward_from_rm_scores(data, return_dict)) is not None:
            return given
        results, lengths = [_read_result(result) for result in self.score_rows(data)], self.response_lengths(data)
        rewards = torch.zeros_like(data.batch["responses"], dtype=torch.float32)
        for row, (score, _, _) in enumerate(results):
            rewards[row, max(lengths[row] - 1, 0)] = score
        if self.num_examine:
            self._examine(data, rewards.sum(-1).tolist())
        if not return_dict:
            return rewards
        names = dict.fromkeys(name for _, extras, _ in results for name in extras)
        return {
            "reward_tensor": rewards,
            "reward_extra_info": {name: [extras.get(name) for _, extras, _ in results] for name in names},
            "reward_errors": [error for _, _, error in results],
        }

    def score_rows(self, data: DataProto) -> list[Any]:
        """Return for each row a number, a dictionary with `score`, or a `Failure`. This is the method to override."""
        calls = self._calls(data)
        if isinstance(self.compute_score, RewardFunction):
            return self.compute_score.map(calls, self.seed_names(data))
        return [self.compute_score(**call) for call in calls]

    @staticmethod
    def response_lengths(data: DataProto) -> list[int]:
        return data.batch["attention_mask"][:, data.batch["prompts"].shape[1] :].sum(-1).tolist()

    def response_texts(self, data: DataProto) -> list[str]:
        rows = zip(data.batch["responses"], self.response_lengths(data), strict=True)
        return [self.tokenizer.decode(ids[:length], skip_special_tokens=True) for ids, length in rows]

    @staticmethod
    def seed_names(data: DataProto) -> list[str]:
        """Return for each row the name that seeds the reward function's random numbers."""
        return [f"{uid}/{row}" for row, uid in enumerate(data.non_tensor_batch.get("uid", ()))]

    def _calls(self, data: DataProto) -> list[dict[str, Any]]:
        calls = []
        for row, text in enumerate(self.response_texts(data)):
            columns = {name: column[row] for name, column in data.non_tensor_batch.items()}
            truth = (columns.get("reward_model") or {}).get("ground_truth")
            values = columns[self.reward_fn_key], text, truth, columns.get("extra_info") or {}
            calls.append(dict(zip(_ARGUMENTS, values, strict=True)))
        return calls

    def _examine(self, data: DataProto, scores: list[float]) -> None:
        shown: Counter[str] = Counter()
        for call, score in zip(self._calls(data), scores, strict=True):
            shown[call["data_source"]] += 1
            if shown[call["data_source"]] <= self.num_examine:
                logger.info(
                    f"[{call['data_source']}] {call['solution_str']!r}, truth {call['ground_truth']!r}: {score}"
                )


@register("prime")
class PrimeRewardManager(NaiveRewardManager):
    """verl's name for scoring in a process pool, which `naive` does here too."""

    scope = "group"
    only_calls_function = True
    reads_only_responses = True


@register("batch")
class BatchRewardManager(NaiveRewardManager):
    """Calls the function once, with a list for each argument, and takes a list of results."""

    scope = "batch"
    only_calls_function = True
    reads_only_responses = True
    argument_names = tuple(f"{name}s" for name in _ARGUMENTS)

    def __init__(
        self,
        tokenizer: Any,
        num_examine: int = 0,
        compute_score: Callable[..., Any] | None = None,
        reward_fn_key: str = "data_source",
        **reward_kwargs: Any,
    ) -> None:
        super().__init__(tokenizer, num_examine, compute_score, reward_fn_key)
        self.reward_kwargs = reward_kwargs

    def score_rows(self, data: DataProto) -> list[Any]:
        calls, keys = self._calls(data), self.seed_names(data)
        arguments = {f"{name}s": [call[name] for call in calls] for name in _ARGUMENTS} | self.reward_kwargs
        if isinstance(self.compute_score, RewardFunction):
            (results,) = self.compute_score.map([arguments], keys[:1], samples_per_call=len(calls))
        else:
            results = self.compute_score(**arguments)
        if isinstance(results, Failure):
            return [results] * len(calls)
        results = results.tolist() if hasattr(results, "tolist") else results
        if not isinstance(results, list | tuple) or len(results) != len(calls):
            return [Failure(f"The reward function must return a list of {len(calls)}, not {results!r:.200}")] * len(
                calls
            )
        return list(results)


def _read_result(result: Any) -> tuple[float, dict[str, Any], str | None]:
    """Return the score, the extras and an error message, which is None unless there is no valid score."""
    if isinstance(result, Failure):
        return math.nan, {}, result.reason
    extras = dict(result) if isinstance(result, Mapping) else {}
    value: Any = extras.get("score") if isinstance(result, Mapping) else result
    try:
        score = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        score = math.nan
    if abs(score) <= torch.finfo(torch.float32).max:
        return score, extras, None
    return (
        math.nan,
        {},
        f"The reward function returned {result!r:.200}, not a finite number or a dict with one as 'score'.",
    )
