"""The `longrl` reward manager, which scores a response's answer and its citations."""

import logging
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

from hpo import DataProto
from hpo.errors import ConfigError, DataError, RewardError
from hpo.rewards.managers import Failure, NaiveRewardManager, register, say_unused
from recipe.longrl import scoring
from recipe.longrl.judge import Judge, JudgeSettings, messages
from recipe.longrl.rows import Task, missing_chunks

logger = logging.getLogger("hpo.recipe")


@register("longrl")
class LongRLRewardManager(NaiveRewardManager):
    scope = "group"

    def __init__(
        self,
        tokenizer: Any,
        num_examine: int = 0,
        compute_score: Callable[..., Any] | None = None,
        reward_fn_key: str = "data_source",
        max_resp_len: int | None = None,
        overlong_buffer_cfg: Any = None,
        judge: Mapping[str, Any] | None = None,
        answer_only: bool = False,
    ) -> None:
        super().__init__(tokenizer, num_examine, None, reward_fn_key)
        say_unused("longrl", compute_score, overlong_buffer_cfg)
        if not isinstance(answer_only, bool):
            raise ConfigError(f"reward_model.reward_kwargs.answer_only must be true or false, not {answer_only!r}.")
        self._answer_only = answer_only
        settings = JudgeSettings.find(judge)
        self._judge = Judge(settings) if settings else None
        self._has_reported_truncation = False

    def prepare(self) -> None:
        if self._judge:
            logger.info(f"Answers are judged at {self._judge.address}.")
        else:
            logger.info("No judge is set (LONGRL_JUDGE_URL), so answers are compared by normalised exact match.")

    def check_row(self, fields: Mapping[str, Any], prompt: str) -> None:
        if missing := missing_chunks(prompt, Task.of(fields, for_judge=bool(self._judge)).evidence):
            tags = f"<CHUNK_{missing[0]}>...</CHUNK_{missing[0]}>"
            raise DataError(f"extra_info.ref_chunks has {missing[0]}, and the prompt has no {tags}.")

    def score_rows(self, data: DataProto) -> list[Any]:
        responses = [scoring.parse(text) for text in self.response_texts(data)]
        tasks = [Task.of(data[row].non_tensor_batch, for_judge=bool(self._judge)) for row in range(len(data))]
        asked: dict[str, Future[bool]] = {}  # A group's samples often give the same answer.
        verdicts = [
            response and self._verdict(task, response.answer, asked)
            for task, response in zip(tasks, responses, strict=True)
        ]
        results: list[Any] = []
        for task, response, verdict, lost in zip(
            tasks, responses, verdicts, self._lost_evidence(data, tasks), strict=True
        ):
            try:
                is_correct = verdict.result() if isinstance(verdict, Future) else bool(verdict)
            except RewardError as error:
                results.append(Failure(str(error)))
            else:
                scores = scoring.reward(response.citations if response else [], task.evidence, is_correct)
                if self._answer_only:  # The full score stays as an extra, so that the two rewards' runs compare.
                    scores |= {"score": scores["answer_acc"], "full_score": scores["score"]}
                results.append(scores | {"evidence_truncated": float(lost)})
        return results

    def _verdict(self, task: Task, answer: str, asked: dict[str, Future[bool]]) -> bool | Future[bool]:
        if self._judge is None:
            return scoring.same_answer(answer, task.answer)
        chat = messages(task.question, task.evidence_texts, task.answer, answer)
        if (case := chat[-1]["content"]) not in asked:
            asked[case] = self._judge.submit(chat)
        return asked[case]

    def _lost_evidence(self, data: DataProto, tasks: list[Task]) -> list[bool]:
        """Return whether truncation cut each row's evidence. Loading does not compute truncated prompts' tokens."""
        texts: dict[bytes, str] = {}
        lost = []
        for ids, task in zip(data.batch["prompts"], tasks, strict=True):
            if (key := ids.numpy().tobytes()) not in texts:
                texts[key] = self.tokenizer.decode(ids, skip_special_tokens=True)
            lost.append(bool(missing := missing_chunks(texts[key], task.evidence)))
            if missing and not self._has_reported_truncation:
                self._has_reported_truncation = True
                logger.warning(
                    f"Warning: truncation has removed the cited chunk {missing[0]} from the prompt for "
                    f"{task.question or task.answer!r:.80}. reward/evidence_truncated/mean is their share. "
                    "Raise data.max_prompt_length, or set data.filter_overlong_prompts=true."
                )
        return lost

    def close(self) -> None:
        if self._judge:
            self._judge.close()
