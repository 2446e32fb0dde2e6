"""Finding the checkpoint that a run resumes from."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from hpo.checkpoint.checkpoints import Checkpoints, TrainerState, check_files, read_state
from hpo.checksums import FindDamage, first_damage
from hpo.config.schema import Config
from hpo.errors import CheckpointError, DamagedCheckpoint
from hpo.tracking.metrics_file import MetricsFile
from hpo.tracking.terminal import warn


@dataclass(frozen=True)
class Resume:
    folder: Path
    state: TrainerState


def find_resume(config: Config, checkpoints: Checkpoints, find_damage: FindDamage = first_damage) -> Resume | None:
    parts = ["model", "optimizer"] if config.trains else ["model"]
    folder, open_whole = None, partial(_open, parts=parts, find_damage=find_damage)
    try:
        folder = checkpoints.to_resume()
        return None if folder is None else open_whole(folder)
    except DamagedCheckpoint as damage:
        if config.trainer.resume_mode != "auto":
            raise
        earlier = _newest_whole(checkpoints, folder, open_whole)
        if earlier is None:
            raise DamagedCheckpoint(
                f"{damage}\nThe run has no earlier checkpoint. To start afresh, set trainer.resume_mode=disable."
            ) from damage
        warn(f"{damage}\nThe newest whole checkpoint is {earlier.folder}.")
        return earlier


def _open(folder: Path, parts: list[str], find_damage: FindDamage) -> Resume:
    state = read_state(folder)
    for part in parts:
        if part not in state.contents:
            raise CheckpointError(
                f"Cannot resume from {folder}: its save_contents had no {part}. "
                "To start afresh, set trainer.resume_mode=disable or another trainer.default_local_dir."
            )
    check_files(folder, state, parts, find_damage)
    return Resume(folder, state)


def _newest_whole(
    checkpoints: Checkpoints, damaged: Path | None, open_whole: Callable[[Path], Resume]
) -> Resume | None:
    for step in reversed(own_steps(checkpoints)):
        if damaged is None or step < int(damaged.name.rpartition("_")[2]):
            with suppress(CheckpointError):
                return open_whole(checkpoints.path(step))
    return None


def own_steps(checkpoints: Checkpoints) -> list[int]:
    """Return the steps of the checkpoints that belong to the run in this directory, and not to an earlier one."""
    if (lineage := checkpoints.lineage()) is not None:
        return lineage
    # With no lineage file, use the metrics: a checkpoint is this run's if its step time equals the logged one.
    logged, own = MetricsFile(checkpoints.folder).rows(), []
    for step in checkpoints.steps():
        with suppress(CheckpointError):
            if logged.get(step, {}).get("timing_s/step") == read_state(checkpoints.path(step)).metrics.get(
                "timing_s/step"
            ):
                own.append(step)
    return own
