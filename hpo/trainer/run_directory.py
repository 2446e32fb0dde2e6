"""Opening a run directory: taking it for this job, and finding out where the run stands."""

import errno
import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import yaml

from hpo import atomic
from hpo.config.saving import without_secrets
from hpo.config.schema import Config
from hpo.errors import CheckpointError, ConfigError
from hpo.tracking.metrics_file import MetricsFile
from hpo.trainer.checkpoints import Checkpoints, TrainerState, read_state


@dataclass(frozen=True)
class Resume:
    folder: Path
    state: TrainerState


@dataclass(frozen=True)
class RunDirectory:
    config: Config
    checkpoints: Checkpoints
    resume: Resume | None

    @property
    def first_step(self) -> int:
        return self.resume.state.step if self.resume else 0

    def begin(self) -> MetricsFile:
        """Write the configuration, and bring the metrics back to the first step. Called once start-up has succeeded."""
        trainer, folder = self.config.trainer, self.checkpoints.folder
        if not (trainer.val_only and (folder / "config.yaml").exists()):
            atomic.write_text(folder / "config.yaml", yaml.safe_dump(without_secrets(self.config), sort_keys=False))
        metrics = MetricsFile(folder)
        if trainer.val_only:
            return metrics
        continues = self.resume is not None and trainer.resume_mode == "auto"
        metrics.rewind(self.first_step if self.resume else -1, keep_copy=not continues)
        if self.resume and continues:  # Whatever the run had left to do after writing its checkpoint.
            if self.first_step not in metrics:
                metrics.log(self.first_step, self.resume.state.metrics)
            self.checkpoints.prune(self.first_step)
        return metrics


@contextmanager
def open_run_directory(config: Config) -> Iterator[RunDirectory]:
    checkpoints = Checkpoints(config.trainer)
    try:
        checkpoints.folder.mkdir(parents=True, exist_ok=True)
        lock = (checkpoints.folder / ".lock").open("w")
    except OSError as error:
        raise ConfigError(
            f"trainer.default_local_dir: cannot write to {checkpoints.folder}: {error.strerror}."
        ) from None
    with lock:
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # Or recovery would remove another job's save in progress.
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):  # Anything else is a file system without locks.
                raise ConfigError(
                    f"Another job is running in {checkpoints.folder} (trainer.default_local_dir)."
                ) from None
        atomic.recover(checkpoints.folder)
        yield RunDirectory(config, checkpoints, _find_resume(config, checkpoints))


def _find_resume(config: Config, checkpoints: Checkpoints) -> Resume | None:
    folder = checkpoints.to_resume()
    if folder is None:
        return None
    state = read_state(folder)
    for part in ["model"] if config.trainer.val_only else ["model", "optimizer"]:
        if part not in state.contents:
            raise CheckpointError(
                f"Cannot resume from {folder}: its save_contents had no {part}. "
                "To start afresh, set trainer.resume_mode=disable or another trainer.default_local_dir."
            )
    return Resume(folder, state)
