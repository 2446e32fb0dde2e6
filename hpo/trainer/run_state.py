"""Saving and restoring everything that a run needs to go on exactly where it was."""

from collections.abc import Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from hpo import atomic
from hpo.background import start_in_thread
from hpo.checkpoint.checkpoints import Checkpoints, TrainerState, write_state
from hpo.checkpoint.compatibility import check_origin, settings_of
from hpo.collect.collector import EpisodeSource
from hpo.config.schema import Config
from hpo.errors import CheckpointError, HpoError
from hpo.single_controller import WorkerGroup
from hpo.tracking.logger import Metrics
from hpo.tracking.terminal import warn
from hpo.trainer.learn.learner import Learner
from hpo.workers.role import Role

_EXPORT_FOLDER = "actor/huggingface"
_DATA_CHECKSUM = "data_checksum"
_CLEAN_UP_SECONDS = 3


class Position(NamedTuple):
    """The state that a step changes before it touches the weights."""

    collector: dict[str, Any]
    kl_coef: float


@dataclass
class RunState:
    config: Config
    checkpoints: Checkpoints
    learner: Learner
    collector: EpisodeSource
    _saving: Future[None] | None = None

    def _trained_roles(self) -> dict[str, Role]:
        roles = {"actor": self.learner.actor, "critic": self.learner.critic}
        return {name: role for name, role in roles.items() if role is not None}

    def position(self) -> Position:
        return Position(self.collector.state_dict(), self.learner.advantages.kl_controller.value)

    def save(self, step: int, metrics: Metrics, position: Position | None = None) -> None:
        """Start a checkpoint. `position` is the one after that step, if the run has gone on since."""
        position = position or self.position()
        self.wait()
        settings, roles = self.config.actor_rollout_ref.actor.checkpoint, self._trained_roles()
        state = TrainerState(
            step=step,
            contents=settings.save_contents,
            roles=list(roles),
            collector=position.collector | {_DATA_CHECKSUM: self.collector.data_checksum},
            kl_coef=position.kl_coef,
            metrics=dict(metrics),
            origins={name: role.workers.origin() for name, role in roles.items()},
            settings=settings_of(self.config),
        )
        with ExitStack() as writing:
            folder = writing.enter_context(self.checkpoints.writing(step))
            if "hf_model" in state.contents:  # Its ranks must gather the weights together, so it cannot wait.
                self.learner.actor.workers.export(folder / _EXPORT_FOLDER)
            for name, role in roles.items():
                role.workers.start_save(folder / name, state.contents)
            self._saving = start_in_thread(partial(self._finish, writing.pop_all(), folder, state))
        if not settings.async_save:
            self.wait()

    def _finish(self, writing: ExitStack, folder: Path, state: TrainerState) -> None:
        """Wait for every rank's files. Leaving `writing` then makes the folder the latest checkpoint."""
        with writing:
            checksums = saved_checksums(folder, {name: role.workers for name, role in self._trained_roles().items()})
            if "hf_model" in state.contents and self.config.trainer.keep_hf_checkpoints:
                with atomic.write_folder(self.checkpoints.folder / f"global_step{state.step}_hf") as kept:
                    atomic.link_files(folder / _EXPORT_FOLDER, kept)
            write_state(folder, replace(state, checksums=checksums))

    def wait(self) -> None:
        """Return once the checkpoint that is being written is whole. Raises if it could not be written."""
        if self._saving:
            wait([self._saving])
            self.check()

    def check(self) -> None:
        """Raise if a checkpoint has failed in the background."""
        if self._saving and self._saving.done():
            ended, self._saving = self._saving, None
            ended.result()

    @contextmanager
    def finishing_saves(self) -> Iterator[None]:
        """Let a checkpoint finish even if the block fails. Only an order to stop at once abandons it."""
        try:
            yield
        except Exception:
            try:
                self.wait()
            except HpoError as error:  # The block's own error is the one that ends the run.
                warn(str(error))
            raise
        finally:
            if self._saving and not self._saving.done():
                for role in self._trained_roles().values():
                    role.workers.abandon_save()
                wait([self._saving], _CLEAN_UP_SECONDS)

    def restore(self, folder: Path, state: TrainerState) -> None:
        roles = self._trained_roles()
        if missing := [name for name in roles if name not in state.roles]:
            raise CheckpointError(f"Cannot resume from {folder}: it has no {missing[0]}, which this run trains.")
        self.collector.load_state_dict(state.collector)
        if _DATA_CHECKSUM in state.collector and state.collector[_DATA_CHECKSUM] != self.collector.data_checksum:
            warn(
                f"the training data has changed since {folder} was saved. The run goes on by row number, so if rows "
                "have moved, this epoch repeats some prompts and skips others."
            )
        for name, role in roles.items():
            role.workers.load_state(folder / name, with_optimizer=True)
            check_origin(folder, state, self.config, name, role.workers.origin())
        if self.config.algorithm.kl_ctrl.type == "adaptive":
            self.learner.advantages.kl_controller.value = state.kl_coef

    def export_final(self) -> Path:
        final = self.checkpoints.folder / "final"
        try:
            # Without checkpoints, the final/ that is here may be the only copy of an earlier run's model.
            with atomic.write_folder(final, keep_old_as=final.with_name("final.earlier")) as folder:
                self.learner.actor.workers.export(folder)
            if self.config.trainer.export_dir is not None:
                source, final = final, Path(self.config.trainer.export_dir).expanduser().absolute()
                _publish(source, final)
        except OSError as error:
            raise CheckpointError(f"Cannot write {final}: {error}") from error
        return final


def saved_checksums(folder: Path, saving: Mapping[str, WorkerGroup]) -> dict[str, int]:
    """Wait until every rank has written its files. `saving` has each role's workers by the name of its subfolder."""
    outcomes = {name: workers.execute_all_aside("finish_save") for name, workers in saving.items()}
    checksums: dict[str, int] = {}
    for name, by_rank in outcomes.items():
        for outcome in by_rank:
            if isinstance(outcome, CheckpointError):
                raise outcome
            checksums |= {f"{name}/{file}": checksum for file, checksum in outcome.items()}
    if unseen := [name for name in checksums if not (folder / name).exists()]:
        raise CheckpointError(f"{unseen[0]} is on a file system that the controller does not see.")
    return checksums


def _publish(source: Path, target: Path) -> None:
    """Copy an export file by file, since the target may hold other things, even the run directory."""
    if source.resolve() == target.resolve():
        return
    atomic.link_files(source, target)
    for path in [*target.glob("model.safetensors*"), *target.glob("model-*-of-*.safetensors")]:
        if not (source / path.name).exists():  # Of an earlier export, which transformers might load instead.
            path.unlink()
