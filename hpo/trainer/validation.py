"""Scoring the policy on the validation prompts."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from hpo.batch.groups import Group, Sample, all_samples
from hpo.collect.prompt_loader import PromptLoader
from hpo.collect.rollout import Rollout
from hpo.config.schema import Config
from hpo.data.dataset import PromptDataset
from hpo.rewards.failures import settle_failures
from hpo.rewards.scoring import Scorer
from hpo.tracking.logger import Metrics
from hpo.trainer.report.metrics import timed
from hpo.trainer.report.reporter import Reporter
from hpo.trainer.validation_metrics import validation_metrics


class Validator:
    """Scores the policy on the validation set, always with the same noise, so that only the weights move the score."""

    def __init__(
        self,
        config: Config,
        dataset: PromptDataset,
        rollout: Rollout,
        scorer: Scorer,
        measure: Callable[[Sequence[Group]], Metrics] | None = None,
    ) -> None:
        """`measure` gives further metrics of the validation's episodes."""
        self._dataset, self._rollout, self._scorer, self._measure = dataset, rollout, scorer, measure
        self._prompts = PromptLoader(dataset, all_at_once=rollout.engine.reproducible)
        self._n = config.actor_rollout_ref.rollout.val_kwargs.n
        self._batch_size = config.data.val_batch_size or len(dataset)
        self._reward_config, self._is_greedy = config.reward_model, config.validation_is_greedy
        self._confidence = config.trainer.val_confidence

    def validate(self, step: int, report: Reporter) -> Metrics:
        metrics: Metrics = {}
        with timed(metrics, "testing"):
            groups = self._scored_groups()
            sources = [group.samples[0].prompt.fields["data_source"] for group in groups]
            results = [[_result(each) for each in group.samples if not each.is_unscored] for group in groups]
            metrics |= validation_metrics(sources, results, self._n, self._is_greedy, self._confidence)
            metrics |= self._rollout.agent_metrics(groups, validation=True)
            metrics |= self._measure(groups) if self._measure else {}
        report.validation_samples(step, groups)
        return metrics | {"val-aux/error_rate": self._check_errors(groups)}

    def _scored_groups(self) -> list[Group]:
        groups: list[Group] = []
        rows = range(len(self._dataset))
        for start in rows[:: self._batch_size]:
            self._rollout.resume()
            batch = self._rollout.wait_for(self._play(rows[start : start + self._batch_size], groups))
            self._scorer.score_if_batch_scope(batch)
            groups += batch
            self._check_errors(groups)
        return groups

    async def _play(self, rows: range, earlier: list[Group]) -> list[Group]:
        finished = list(earlier)

        async def play(row: int) -> Group:
            group = await self._rollout.play(row, self._prompts.load(row), self._scorer)
            finished.append(group)
            if any(sample.error for sample in group.samples):
                self._check_errors(finished)  # A reward that always hangs must not be waited for on every row.
            return group

        return await asyncio.gather(*map(play, rows))

    def _check_errors(self, groups: list[Group]) -> float:
        return settle_failures(all_samples(groups), self._reward_config, len(self._dataset) * self._n)


def _result(sample: Sample) -> dict[str, Any]:
    return {} if sample.is_dropped else sample.extras | {"reward": sample.score}
