"""What a run says about itself: metrics, samples, and warnings."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hpo import atomic
from hpo.batch.groups import Group, Sample, all_samples, failed_parts
from hpo.collect.collector import Collected
from hpo.config.redaction import redact_message
from hpo.config.schema import Config
from hpo.seeding import derive_seed
from hpo.tracking import Tracker
from hpo.tracking.logger import Metrics
from hpo.tracking.terminal import NonFatalErrors, warn
from hpo.trainer.report.excerpts import excerpts
from hpo.trainer.report.mismatch import MismatchAlarm


class Reporter:
    def __init__(self, config: Config, tracker: Tracker, tokenizer: Any, mismatch: MismatchAlarm) -> None:
        self._config, self._tracker, self._tokenizer = config.trainer, tracker, tokenizer
        self._mismatch, self._non_fatal = mismatch, NonFatalErrors()

    def metrics(self, step: int, metrics: Metrics) -> None:
        self._tracker.log(step, metrics)
        self._mismatch.check(step, metrics)

    def training_samples(self, step: int, collected: Collected) -> None:
        warn_of_failures(f"at step {step}", collected.scored, "are left out")
        self._write(self._config.rollout_data_dir, step, collected.groups)
        self._keep_excerpts(step, "training", collected.groups)

    def validation_samples(self, step: int, groups: Sequence[Group]) -> None:
        warn_of_failures(f"at step {step}", all_samples(groups), "count as wrong in this validation")
        self._write(self._config.validation_data_dir, step, groups)
        # Spread over the whole set, and the same prompts each time.
        shuffled = sorted(groups, key=lambda group: derive_seed(group.uid))
        self._keep_excerpts(step, "validation", shuffled)
        if shown := shuffled[: self._config.log_val_generations]:
            self._tracker.log_samples(step, [self._describe(step, group.samples[0]) for group in shown])

    def _keep_excerpts(self, step: int, split: str, groups: Sequence[Group]) -> None:
        with self._non_fatal.tolerating("keep samples for the report"):
            self._tracker.samples.add(step, split, excerpts(groups, self._tokenizer, trains=split == "training"))

    def _write(self, folder: str | None, step: int, groups: Sequence[Group]) -> None:
        if folder is not None:
            rows = (self._describe(step, sample) for group in groups for sample in group.samples)
            with self._non_fatal.tolerating(f"write samples to {folder}"):
                text = "".join(json.dumps(row, ensure_ascii=False, default=str, skipkeys=True) + "\n" for row in rows)
                atomic.write_text(Path(folder).expanduser() / f"{step}.jsonl", text)

    def _describe(self, step: int, sample: Sample) -> dict[str, Any]:
        rows, plain = sample.trajectory.rows, sample.trajectory.plain
        own = {
            "input": self._tokenizer.decode(
                plain(rows[0].prompt_ids if rows else sample.prompt.token_ids), skip_special_tokens=True
            ),
            "output": self._tokenizer.decode(plain(sample.trajectory.transcript_ids), skip_special_tokens=True),
            "gts": sample.prompt.label,
            "score": sample.shown_score,
            "step": step,
            "uid": sample.uid,
            **({"error": redact_message(sample.error)} if sample.error else {}),
        }
        return own | {name: value for name, value in sample.extras.items() if name not in own}


def warn_of_failures(when: str, samples: Sequence[Sample], if_dropped: str) -> None:
    if failed := [sample for sample in samples if sample.error]:
        fates = {if_dropped if sample.is_dropped else f"get the score {sample.score:g}" for sample in failed}
        warn(
            f"{when} the {failed_parts(failed)} failed for {len(failed)} of {len(samples)} samples, "
            f"which {' or '.join(sorted(fates))}. The first, from {failed[0].prompt.place}:\n{failed[0].error}"
        )
