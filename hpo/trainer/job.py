"""The parts that every kind of job builds. Whatever can fail quickly comes before a model is loaded."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

from hpo.checkpoint.checkpoints import Checkpoints
from hpo.checkpoint.compatibility import check_origin, check_settings
from hpo.checkpoint.resuming import Resume
from hpo.checkpoint.run_directory import RunDirectory, open_run_directory
from hpo.collect.collector import EpisodeSource
from hpo.data.custom_sampler import CustomSampler
from hpo.data.dataset import PromptDataset, has_images, load_records
from hpo.data.dataset_class import warn_of_unread_keys
from hpo.data.readers import Record
from hpo.data.sampler import PromptSampler
from hpo.errors import ConfigError
from hpo.models.image_processing import load_vision, processor_template
from hpo.models.loading import load_model_config, load_tokenizer, why_not_packed
from hpo.plan.roles import ACTOR, RoleSpec
from hpo.plan.run_plan import RunPlan
from hpo.plugins import import_object
from hpo.runtime.stopping import StopRequest
from hpo.tracking import Tracker
from hpo.tracking.logger import Metrics, RunInfo
from hpo.trainer.launcher import Launcher, launcher_for
from hpo.trainer.learn.learner import Learner
from hpo.trainer.loop import Trainer, Validates
from hpo.trainer.report.mismatch import MismatchAlarm
from hpo.trainer.report.reporter import Reporter
from hpo.trainer.run_state import RunState
from hpo.workers.role import Role

logger = logging.getLogger(__name__)


class Job(ABC):
    """One attempt at a run. What it starts ends with `resources`."""

    def __init__(self, plan: RunPlan, resources: ExitStack) -> None:
        config = self._config = plan.config
        self._layout, self._passes, self._resources = plan.layout, plan.passes, resources
        self._tokenizer = load_tokenizer(config.actor_rollout_ref.model)
        self._load_vision()
        warn_of_unread_keys(config.data)
        self._tool_format = config.actor_rollout_ref.rollout.multi_turn.format
        self._make_room: Callable[[], None] = lambda: None  # It suspends the engine, once there is one.
        self.owns_directory = False

    @abstractmethod
    def run(self) -> Metrics:
        """Do the job, and return the last metrics that it logged."""

    def _load_vision(self) -> None:
        model = self._config.actor_rollout_ref.model
        self._vision = loaded[0] if (loaded := load_vision(model, self._config.data)) else None
        if loaded:
            self._tokenizer.chat_template = processor_template(model) or self._tokenizer.chat_template

    def _records(self, training: bool) -> list[Record]:
        """Read a data set. If it has images, the models will be built to take them."""
        records, data = load_records(self._config.data, training, self._tokenizer), self._config.data
        if shown := next((record for record in records if has_images([record], data)), None):
            self._config = self._config.showing_images()
            try:
                self._load_vision()
            except ConfigError as error:
                raise ConfigError(f"{shown.place} has images. {error}") from None
        return records

    @staticmethod
    def _describe_data(dataset: PromptDataset, kind: str, rows: str, remark: str | None = None) -> None:
        dropped = f", after leaving out {dataset.dropped:,} that are too long" if dataset.dropped else ""
        if dataset.image_tokens:
            remark = f"A row's images take up to {dataset.image_tokens:,} tokens. {remark or ''}"
        logger.info(f"{kind} data: {len(dataset):,} {rows}{dropped}. {remark or ''}".strip())

    def _say_if_not_packed(self) -> None:
        model = self._config.actor_rollout_ref.model
        if reason := why_not_packed(model, load_model_config(model)):
            logger.info(f"This model takes the plain path, in padded batches that share no tokens, because {reason}.")

    def _sampler(self, dataset: PromptDataset) -> tuple[PromptSampler, int]:
        data, trainer = self._config.data, self._config.trainer
        seed = trainer.seed if data.seed is None else data.seed
        if data.sampler.class_path:
            sampler: PromptSampler = CustomSampler(dataset.records, data, trainer.total_epochs, seed)
        else:
            sampler = PromptSampler(len(dataset), data.train_batch_size, trainer.total_epochs, data.shuffle, seed)
        available = sampler.batches_per_epoch * trainer.total_epochs
        total_steps = min(trainer.total_training_steps or available, available)
        cut_short = ", where trainer.total_epochs ends" if total_steps < (trainer.total_training_steps or 0) else ""
        logger.info(f"Steps: {sampler.batches_per_epoch:,} an epoch, {total_steps:,} in all{cut_short}.")
        return sampler, total_steps

    def _directory(self) -> RunDirectory:
        # Only a resume needs the launcher this early.
        opening = open_run_directory(self._config, lambda *files: self._launcher.first_damage(*files))
        directory = self._resources.enter_context(opening)
        if resume := directory.resume:
            val_only = self._config.trainer.val_only
            changes = [] if val_only else check_settings(resume.folder, resume.state, self._config)
            action = "Validating the weights of" if val_only else "Resuming from"
            logger.info(f"{action} {resume.folder}. To use model.path's, set trainer.resume_mode=disable.")
            if changes:
                logger.info(f"Changed since it was saved: {', '.join(changes)}.")
        return directory

    @cached_property
    def _launcher(self) -> Launcher:
        return launcher_for(self._config, self._layout, self._resources)

    def _profiling(self, step: int) -> AbstractContextManager[None]:
        trainer = self._config.trainer
        if step not in trainer.profile_steps:
            return nullcontext()
        folder = Path(trainer.profile_dir or Checkpoints(trainer).folder / "profile").expanduser().absolute()
        return self._launcher.profiling(folder / f"step_{step}")

    def _role(self, spec: RoleSpec, *arguments: Any) -> Role:
        worker_class = import_object(*spec.worker.rsplit(":", 1))
        started = Role(self._launcher.start(spec.name, worker_class, *arguments), self._config.data.max_response_length)
        if self._layout.roles[spec.name].pool == self._layout.engine_pool:
            started.before_pass = lambda: self._make_room()
        return started

    def _check_shared(self, directory: RunDirectory) -> None:
        if self._config.trainer.export_final or self._config.trainer.save_freq > 0:
            self._launcher.check_shared(directory.checkpoints.folder)

    def _trained_actor(self, resume: Resume | None, spec: RoleSpec = ACTOR) -> Role:
        """Start the actor for passes without training, with the checkpoint's weights if there is one."""
        actor = self._role(spec)
        if resume:
            actor.workers.load_state(resume.folder / "actor", with_optimizer=False)
            check_origin(resume.folder, resume.state, self._config, "actor", actor.workers.origin())
        return actor

    def _state(self, directory: RunDirectory, learner: Learner, collector: EpisodeSource) -> RunState:
        state = RunState(self._config, directory.checkpoints, learner, collector)
        if directory.resume:
            state.restore(directory.resume.folder, directory.resume.state)
        return state

    def _reporter(self, directory: RunDirectory, total_steps: int) -> Reporter:
        metrics = directory.begin()
        info = RunInfo(self._config, metrics.path.parent, directory.first_step, total_steps)
        tracker = self._resources.enter_context(Tracker(info, metrics))
        return Reporter(self._config, tracker, self._tokenizer, MismatchAlarm(self._config, self._layout))

    def _validate_once(self, validator: Validates, directory: RunDirectory) -> Metrics:
        step = directory.first_step
        report = self._reporter(directory, total_steps=step)
        with self._launcher.watching():
            report.metrics(step, metrics := validator.validate(step, report))
        return metrics

    def _fit(self, trainer: Trainer, directory: RunDirectory, stop: StopRequest) -> Metrics:
        self.owns_directory = True
        with stop.listening(), trainer.state.finishing_saves():
            metrics = trainer.fit(directory.logged())
            if self._config.trainer.export_final:
                logger.info(f"The trained model is in {trainer.state.export_final()}")
        return metrics
