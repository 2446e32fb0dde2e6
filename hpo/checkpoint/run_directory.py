"""Opening a run directory: locking it for this job, and finding the step that the run starts from."""

import errno
import fcntl
import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import yaml

from hpo import atomic
from hpo.checkpoint.checkpoints import Checkpoints
from hpo.checkpoint.compatibility import validation_changes
from hpo.checkpoint.resuming import Resume, find_resume, own_steps
from hpo.checksums import FindDamage, first_damage
from hpo.config.saving import without_secrets
from hpo.config.schema import Config
from hpo.errors import ConfigError
from hpo.tracking.metrics_file import MetricsFile

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunDirectory:
    config: Config
    checkpoints: Checkpoints
    resume: Resume | None

    @property
    def first_step(self) -> int:
        return self.resume.state.step if self.resume else 0

    def logged(self) -> dict[str, float]:
        """Return the metrics already logged for the starting step, if this run logged them."""
        return MetricsFile(self.checkpoints.folder).row(self.first_step) if self._resumes_own_checkpoint() else {}

    def begin(self) -> MetricsFile:
        """Take over the directory for this run, once start-up has succeeded, and return the run's metrics file."""
        if self.config.trainer.val_only:
            return self._begin_validation()
        self._write_config(self.checkpoints.folder)
        metrics = MetricsFile(self.checkpoints.folder)
        self.checkpoints.set_lineage(self._lineage())
        metrics.rewind(self.first_step if self.resume else -1)
        if self.resume is None or not self._resumes_own_checkpoint():
            self.checkpoints.mark_latest(None)  # Otherwise a restart would resume the run that was here before.
            return metrics
        # The last run may have stopped just after it wrote this checkpoint, so finish what follows a save.
        self.checkpoints.mark_latest(self.first_step)
        if not metrics.row(self.first_step):
            metrics.log(self.first_step, self.resume.state.metrics)
        if self.config.trainer.save_freq > 0:
            self.checkpoints.prune(self.first_step)
        return metrics

    def _lineage(self) -> list[int]:
        if not self._resumes_own_checkpoint():
            return []
        own = own_steps(self.checkpoints)
        return [*(step for step in own if step < self.first_step and self.first_step in own), self.first_step]

    def _begin_validation(self) -> MetricsFile:
        """Return the metrics file for a `val_only` run.

        A training run's file gains only a validation that the run itself could have made. Others go to `val_only/`.
        """
        folder = self.checkpoints.folder
        metrics = MetricsFile(folder)
        because = f"{folder} holds a training run"
        if self.resume and self._resumes_own_checkpoint() and self.first_step in own_steps(self.checkpoints):
            changed = validation_changes(self.resume.state, self.config, metrics.has("timing_s/testing"))
            if changed:
                because += f" with another {', '.join(changed)}"
            elif "timing_s/testing" not in metrics.row(self.first_step):
                return metrics
        if metrics.has("training/global_step"):
            folder /= "val_only"
            logger.info(f"{because}, so these results go to {folder}.")
        self._write_config(folder)
        metrics = MetricsFile(folder)
        metrics.rewind(-1)
        return metrics

    def _resumes_own_checkpoint(self) -> bool:
        return (
            self.resume is not None and self.resume.folder.resolve() == self.checkpoints.path(self.first_step).resolve()
        )

    def _write_config(self, folder: Path) -> None:
        atomic.write_text(folder / "config.yaml", yaml.safe_dump(without_secrets(self.config), sort_keys=False))


@contextmanager
def open_run_directory(config: Config, find_damage: FindDamage = first_damage) -> Iterator[RunDirectory]:
    checkpoints = Checkpoints(config.trainer)
    for key in ("default_local_dir", "rollout_data_dir", "validation_data_dir", "export_dir"):
        _make_folder(key, getattr(config.trainer, key))
    _make_folder("profile_dir", config.trainer.profile_dir if config.trainer.profile_steps else None)
    with (checkpoints.folder / ".lock").open("w") as lock:
        try:
            # Without the lock, `atomic.recover` could remove a save that another job has in progress.
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):  # Other errors mean that the file system has no locks.
                raise ConfigError(
                    f"Another job is running in {checkpoints.folder} (trainer.default_local_dir)."
                ) from None
        atomic.recover(checkpoints.folder)
        yield RunDirectory(config, checkpoints, find_resume(config, checkpoints, find_damage))


def _make_folder(key: str, name: str | None) -> None:
    if name is None:
        return
    folder = Path(name).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ConfigError(f"trainer.{key}: cannot write to a folder {folder}: {error.strerror}.") from None
