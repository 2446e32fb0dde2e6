"""Sampling from a model for each row of the data, and writing the samples with their scores."""

import asyncio
import logging
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from hpo.batch.groups import Group, all_samples
from hpo.checkpoint.checkpoints import Checkpoints
from hpo.checkpoint.resuming import find_resume
from hpo.collect.prompt_loader import PromptLoader
from hpo.collect.rollout import Rollout
from hpo.config.generation_schema import GenerationConfig
from hpo.config.schema import DatasetClassConfig
from hpo.data.chats import FINISHED, SCORES
from hpo.data.dataset import PromptDataset, stored_records
from hpo.data.dataset_class import records_of_class
from hpo.data.tables import check_writable, write_table
from hpo.plugins import memory
from hpo.rewards.failures import settle_failures
from hpo.rewards.setup import prepare_manager
from hpo.tracking.logger import Metrics
from hpo.tracking.terminal import warn
from hpo.trainer.report.reporter import warn_of_failures
from hpo.trainer.report.sampled_rows import with_samples
from hpo.trainer.sampling_job import SamplingJob

logger = logging.getLogger(__name__)


class GenerationJob(SamplingJob):
    _config: GenerationConfig

    def run(self) -> Metrics:
        path = Path(str(self._config.data.output_path)).expanduser()
        check_writable(path, self._config.data.train_files)
        self._hold_rows_of_class()
        records = self._records(training=True)
        config, dataset = self._config, self._dataset(records, training=True, kind="Input")
        # A run directory's checkpoint is used only if it is named, since its default is that of any other run.
        is_named = config.trainer.resume_mode == "resume_path"
        resume = find_resume(config, Checkpoints(config.trainer)) if is_named else None
        prepare_manager(self._manager)
        stored = stored_records(config.data, dataset.records, records)
        rollout, rows = self._fixed_rollout(resume, self._scorer), list[dict[str, Any]]()
        try:
            with self._launcher.watching():
                for start in range(0, len(dataset), config.data.train_batch_size):
                    groups = self._scored_groups(dataset, rollout, start)
                    rows += (with_samples(next(stored), each, config.data, self._tokenizer) for each in groups)
                    logger.info(f"Sampled for {len(rows):,} of {len(dataset):,} prompts.")
        except BaseException:
            if rows:
                write_table(unfinished := path.with_suffix(f".unfinished{path.suffix}"), rows)
                warn(f"the {len(rows):,} rows that were done are in {unfinished}.")
            raise
        write_table(path, rows)
        return _summary(rows, path)

    def _hold_rows_of_class(self) -> None:
        """Read a `data.custom_cls` only once. The output repeats its rows, and a second instance might have others."""
        if (data := self._config.data).custom_cls.path:
            records = records_of_class(data, data.train_files, data.train_max_samples, self._tokenizer)
            name = f"{memory.PREFIX}{data.custom_cls.name}"
            self._resources.enter_context(memory.holding({name: [record.fields for record in records]}))
            self._config = replace(
                self._config, data=replace(data, custom_cls=DatasetClassConfig(), train_files=[name])
            )

    def _scored_groups(self, dataset: PromptDataset, rollout: Rollout, start: int) -> list[Group]:
        rows = range(len(dataset))[start : start + self._config.data.train_batch_size]
        prompts = PromptLoader(dataset, all_at_once=rollout.engine.reproducible)

        async def play() -> list[Group]:
            return await asyncio.gather(*(rollout.play(row, prompts.load(row)) for row in rows))

        rollout.resume()
        groups = rollout.wait_for(play())
        rollout.scorer.score_if_batch_scope(groups)
        samples = all_samples(groups)
        full_batch = min(self._config.data.train_batch_size, len(dataset)) * len(groups[0].samples)
        settle_failures(samples, self._config.reward_model, full_batch)
        warn_of_failures(f"from {groups[0].samples[0].prompt.place} on,", samples, "have no score")
        return groups


def _summary(rows: list[dict[str, Any]], path: Path) -> Metrics:
    finished = [each for row in rows for each in row[FINISHED]]
    metrics = {"samples": float(len(finished)), "finished": fmean(finished)}
    text = f"Wrote {len(finished):,} samples to {path}. {metrics['finished']:.0%} of them ended within the limits"
    if scores := [score for row in rows for score in row.get(SCORES, ()) if score is not None]:
        metrics["score"] = fmean(scores)
        text += f", and their mean score is {metrics['score']:.3g}"
    logger.info(f"{text}.")
    return metrics
