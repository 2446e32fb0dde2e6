"""MEDEA's reward manager, `index_pr`, which scores a response's label and its imagined comments."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from hpo import DataProto
from hpo.errors import DataError
from hpo.rewards.managers import NaiveRewardManager, register, say_unused
from recipe.medea import scoring
from recipe.medea.embedder import Embedder

logger = logging.getLogger("hpo.recipe")


def read_row(fields: Mapping[str, Any]) -> tuple[str, list[str]]:
    """Return the label and the real comments. Each is taken from `extra_info`, or else from `reward_model`."""

    def find(name: str) -> Any:
        values = ((fields.get(place) or {}).get(name) for place in ("extra_info", "reward_model"))
        return next((value for value in values if value is not None), None)

    label, comments = find("ground_truth"), find("real_comments")
    if not isinstance(label, str | int) or not str(label).strip():
        raise DataError(f"extra_info.ground_truth (or reward_model.ground_truth) must be the label, not {label!r:.60}.")
    if not isinstance(comments, list | tuple | np.ndarray) or not all(isinstance(each, str) for each in comments):
        raise DataError(
            f"extra_info.real_comments (or reward_model.real_comments) must be a list of texts, not {comments!r:.60}."
        )
    return str(label).strip(), list(comments)


@register("index_pr")
class MedeaRewardManager(NaiveRewardManager):
    scope = "batch"  # So that a step's comments are embedded together.

    def __init__(
        self,
        tokenizer: Any,
        num_examine: int = 0,
        compute_score: Callable[..., Any] | None = None,
        reward_fn_key: str = "data_source",
        embedding_model: str = "Qwen/Qwen3-Embedding-0.6B",
        embedding_device: str | None = None,
        embedding_batch_size: int = 64,
        min_comments: int = 15,
        reward_num_processes: int | None = None,
        max_resp_len: int | None = None,
        grm: Any = None,
        overlong_buffer: Any = None,
    ) -> None:
        super().__init__(tokenizer, num_examine, None, reward_fn_key)
        idle = {"reward_num_processes": reward_num_processes, "max_resp_len": max_resp_len, "grm": grm}
        say_unused("index_pr", compute_score, overlong_buffer, **idle)
        self.embedder = Embedder(embedding_model, embedding_device, embedding_batch_size)
        self._min_comments = max(min_comments, 1)

    def prepare(self) -> None:
        logger.info(f"Comments are embedded on {self.embedder.model.device}.")

    def check_row(self, fields: Mapping[str, Any], prompt: str) -> None:
        read_row(fields)

    def score_rows(self, data: DataProto) -> list[Any]:
        responses = [scoring.parse(text) for text in self.response_texts(data)]
        labels, real = zip(*(read_row(data[row].non_tensor_batch) for row in range(len(data))), strict=True)
        pairs = {  # Comments beyond the number of real ones are never matched.
            row: (response.comments[: len(real[row])], real[row])
            for row, response in enumerate(responses)
            if response.label is not None and len(response.comments) >= self._min_comments and real[row]
        }
        vectors = self.embedder.embed(*([text for pair in pairs.values() for text in pair[side]] for side in (0, 1)))
        similarity = {
            row: scoring.greedy_similarity(*(np.stack([vectors[text] for text in texts]) for texts in pair))
            for row, pair in pairs.items()
        }
        return [
            scoring.reward(response, labels[row], similarity.get(row), self._min_comments)
            for row, response in enumerate(responses)
        ]
