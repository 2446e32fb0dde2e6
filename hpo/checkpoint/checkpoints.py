"""Checkpoints in a run directory.

A checkpoint becomes visible only when it is complete. The tracker file is updated next, and older checkpoints are
removed last. So whenever a run is killed, the tracker names a checkpoint that loads.
"""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from hpo import atomic
from hpo.checksums import FindDamage, first_damage
from hpo.config.schema import TrainerConfig
from hpo.errors import CheckpointError, DamagedCheckpoint
from hpo.plan.preflight import verl_shards

FORMAT_VERSION = 1
_TRACKER_FILE, STATE_FILE = "latest_checkpointed_iteration.txt", "trainer.json"
_LINEAGE_FILE = "checkpointed_iterations.txt"


@dataclass(frozen=True)
class TrainerState:
    """The controller's part of a checkpoint. Random numbers and the learning rate follow from the step."""

    step: int
    contents: list[str]
    roles: list[str]
    collector: dict[str, Any]
    kl_coef: float
    metrics: dict[str, float]  # This step's metrics, in case the run died before it logged them.
    # A checkpoint may lack the fields below, and the checks that use them are then skipped.
    checksums: dict[str, int] = field(default_factory=dict)  # Each tensor file's CRC-32, by its path in the folder.
    origins: dict[str, dict[str, int]] = field(default_factory=dict)  # Each role's starting weight fingerprint.
    settings: dict[str, str] = field(default_factory=dict)


class Checkpoints:
    def __init__(self, config: TrainerConfig) -> None:
        self._config = config
        self.folder = Path(config.default_local_dir).expanduser().absolute()  # Absolute, as workers use it too.

    def to_resume(self) -> Path | None:
        if self._config.resume_mode == "resume_path":
            return Path(str(self._config.resume_from_path)).expanduser().absolute()
        return None if self._config.resume_mode == "disable" else latest_in(self.folder)

    @contextmanager
    def writing(self, step: int) -> Iterator[Path]:
        """Yield the folder to fill. When the block ends, that folder becomes the latest checkpoint."""
        try:
            with atomic.write_folder(self.path(step)) as folder:
                yield folder
            self.set_lineage([*(earlier for earlier in self.lineage() or () if earlier < step), step])
            self.mark_latest(step)
        except (OSError, CheckpointError) as error:
            latest = latest_in(self.folder)
            left = f"{latest} is intact, and the run can resume from it." if latest else "The run has no earlier one."
            raise CheckpointError(f"The checkpoint of step {step} was not saved. {error}\n{left}") from error
        self.prune(step)

    def mark_latest(self, step: int | None) -> None:
        if step is None:
            (self.folder / _TRACKER_FILE).unlink(missing_ok=True)
        else:
            atomic.write_text(self.folder / _TRACKER_FILE, str(step))

    def lineage(self) -> list[int] | None:
        """Return the steps of the checkpoints that lead up to this run's latest, if the directory records them.

        Any other checkpoint here is left over from a run that was replaced, or from steps that were later repeated.
        """
        path = self.folder / _LINEAGE_FILE
        return [int(step) for step in path.read_bytes().split() if step.isdigit()] if path.exists() else None

    def set_lineage(self, steps: Iterable[int]) -> None:
        atomic.write_text(self.folder / _LINEAGE_FILE, "".join(f"{step}\n" for step in steps))

    def prune(self, latest: int) -> None:
        """Remove the oldest checkpoints. Those after `latest` belong to a rewound or replaced run, and are kept."""
        if (keep := self._config.max_actor_ckpt_to_keep) is None:
            return
        for step in [step for step in self.steps() if step <= latest][:-keep]:
            atomic.remove_folder(self.path(step))

    def steps(self) -> list[int]:
        found = (re.fullmatch(r"global_step_(0|[1-9][0-9]*)", path.name) for path in self.folder.iterdir())
        return sorted(int(match[1]) for match in found if match)

    def path(self, step: int) -> Path:
        return self.folder / f"global_step_{step}"


def latest_in(run_directory: Path) -> Path | None:
    tracker = run_directory / _TRACKER_FILE
    if not tracker.exists():
        return None
    step = tracker.read_text(errors="replace").strip()
    if not step.isdecimal():
        raise DamagedCheckpoint(f"{tracker} should hold a step number, and holds {step!r:.40}.")
    return run_directory / f"global_step_{int(step)}"


def write_state(folder: Path, state: TrainerState) -> None:
    (folder / STATE_FILE).write_text(json.dumps({"format_version": FORMAT_VERSION, **asdict(state)}, indent=1))


def read_state(folder: Path, purpose: str = "resume from") -> TrainerState:
    path = folder / STATE_FILE
    if not path.is_file():
        if verl_shards(folder):
            raise CheckpointError(
                f"Cannot {purpose} {folder}: it is one of verl's own checkpoints, which hpo does not read. Merge it "
                "with `python -m verl.model_merger merge`, and start in a new directory with the result as model.path."
            )
        reason = (
            f"it has no {STATE_FILE}, so it is not one of hpo's checkpoints" if folder.is_dir() else "no such folder"
        )
        raise DamagedCheckpoint(f"Cannot {purpose} {folder}: {reason}.")
    try:
        stored = json.loads(path.read_text())
        if (version := stored.pop("format_version")) != FORMAT_VERSION:
            raise CheckpointError(
                f"{folder} has format {version}, and this hpo reads format {FORMAT_VERSION}. Upgrade hpo."
            )
        return TrainerState(**stored)
    except (AttributeError, KeyError, OSError, TypeError, ValueError) as error:
        raise DamagedCheckpoint(f"{path} is damaged: {error!r}") from error


def check_files(folder: Path, state: TrainerState, parts: Collection[str], find: FindDamage = first_damage) -> None:
    """Raise if a file of `parts` (model, optimizer or both) is damaged. Users may have deleted the other part."""
    wanted = {name: checksum for name, checksum in state.checksums.items() if Path(name).name.startswith(tuple(parts))}
    if damage := find(folder, wanted):
        raise DamagedCheckpoint(f"{folder} is damaged: {damage}.")
