"""Saving and restoring everything that a run needs to go on exactly where it was."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hpo import atomic
from hpo.config.schema import Config
from hpo.errors import CheckpointError
from hpo.tracking.logger import Metrics
from hpo.trainer.checkpoints import Checkpoints, TrainerState, write_state
from hpo.trainer.collector import Collector
from hpo.trainer.compatibility import check_origin, settings_of
from hpo.trainer.learner import Learner
from hpo.trainer.roles import Role


@dataclass
class RunState:
    config: Config
    checkpoints: Checkpoints
    learner: Learner
    collector: Collector

    def _trained_roles(self) -> dict[str, Role]:
        roles = {"actor": self.learner.actor, "critic": self.learner.critic}
        return {name: role for name, role in roles.items() if role is not None}

    def save(self, step: int, metrics: Metrics, position: dict[str, Any] | None = None) -> None:
        """`position` is the collector's state after that step, if it has gone on since."""
        contents, roles = self.config.actor_rollout_ref.actor.checkpoint.save_contents, self._trained_roles()
        kl_coef = self.learner.advantages.kl_controller.value
        state = TrainerState(step, contents, list(roles), position or self.collector.state_dict(), kl_coef, metrics)
        state.settings.update(settings_of(self.config))
        with self.checkpoints.writing(step) as folder:
            for name, role in roles.items():
                role.workers.save_state(folder / name, contents)
                state.origins[name] = role.workers.origin()
                for files in role.workers.checksums(folder / name, contents):
                    state.checksums.update({f"{name}/{file}": checksum for file, checksum in files.items()})
            if unseen := [name for name in state.checksums if not (folder / name).exists()]:
                raise CheckpointError(f"{unseen[0]} is on a file system that the controller does not see.")
            if "hf_model" in contents:
                self.learner.actor.workers.export(exported := folder / "actor" / "huggingface")
                if self.config.trainer.keep_hf_checkpoints:
                    with atomic.write_folder(self.checkpoints.folder / f"global_step{step}_hf") as kept:
                        atomic.link_files(exported, kept)
            write_state(folder, state)

    def restore(self, folder: Path, state: TrainerState) -> None:
        roles = self._trained_roles()
        if missing := [name for name in roles if name not in state.roles]:
            raise CheckpointError(f"Cannot resume from {folder}: it has no {missing[0]}, which this run trains.")
        self.collector.load_state_dict(state.collector)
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


def _publish(source: Path, target: Path) -> None:
    """File by file, since the target may hold other things, even the run directory."""
    if source.resolve() == target.resolve():
        return
    atomic.link_files(source, target)
    for path in [*target.glob("model.safetensors*"), *target.glob("model-*-of-*.safetensors")]:
        if not (source / path.name).exists():  # Of an earlier export, which transformers might load instead.
            path.unlink()
