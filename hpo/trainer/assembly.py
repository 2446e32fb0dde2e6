"""Building a run's parts from its configuration. Whatever can fail quickly comes before a model is loaded."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

from hpo.agents.choosing import Agents
from hpo.batch.building import registered_columns
from hpo.checkpoint.checkpoints import Checkpoints, latest_in
from hpo.checkpoint.compatibility import check_origin, check_settings
from hpo.checkpoint.run_directory import RunDirectory, open_run_directory
from hpo.collect.collector import Collector
from hpo.collect.group_filters import configured_filters
from hpo.collect.rollout import Rollout
from hpo.data.dataset import PromptDataset, has_images, load_records
from hpo.data.readers import Record
from hpo.data.rendering import PromptRenderer
from hpo.data.sampler import PromptSampler
from hpo.engines import EngineSetup
from hpo.errors import ConfigError, DataError, WorkerError, printable
from hpo.models.image_processing import load_vision, processor_template
from hpo.models.loading import end_token_ids, load_model_config, load_tokenizer, why_not_packed
from hpo.plan.roles import ACTOR, CRITIC, REFERENCE, REWARD_MODEL, RoleSpec, roles_with_models
from hpo.plan.run_plan import RunPlan
from hpo.plugins import import_object
from hpo.rewards.learned_reward import LearnedReward, RewardInputs
from hpo.rewards.managers import AbstractRewardManager
from hpo.rewards.scoring import Scorer
from hpo.rewards.setup import (
    build_reward_manager,
    check_rows_can_be_scored,
    check_rows_suit_manager,
    prepare_manager,
    rules_can_validate,
    start_reward_function,
)
from hpo.runtime.determinism import make_torch_deterministic
from hpo.seeding import seed_global_generators
from hpo.tracking import Tracker
from hpo.tracking.logger import Metrics, RunInfo
from hpo.trainer.launcher import Launcher, launcher_for
from hpo.trainer.learn.advantages import Advantages
from hpo.trainer.learn.learner import Learner
from hpo.trainer.loop import Trainer
from hpo.trainer.report.mismatch import MismatchAlarm
from hpo.trainer.report.reporter import Reporter
from hpo.trainer.run_state import RunState
from hpo.trainer.validation import Validator
from hpo.workers.actor import ActorWeights
from hpo.workers.role import Role

logger = logging.getLogger(__name__)


def run_plan(plan: RunPlan) -> Metrics:
    """Carry the plan out, starting again after a worker's failure as often as `trainer.max_restarts` allows."""
    config = plan.config
    registered_columns(config)  # It raises for an unknown column, before any model is loaded.
    restart = 0
    while True:
        restart += 1
        seed_global_generators(config.trainer.seed, "start")
        with ExitStack() as resources:
            if plan.layout.device == "cpu":
                resources.callback(make_torch_deterministic())
            job = _Job(replace(plan, config=config), resources)
            try:
                return job.validate() if config.trainer.val_only else job.train()
            except WorkerError as error:
                if restart > config.trainer.max_restarts:
                    raise
                notice = f"{error}\nRestart {restart} of {config.trainer.max_restarts}."
                logger.warning(printable(notice))
        # Whatever checkpoint the run began with, it now goes on from its own latest.
        if job.owns_directory and latest_in(Checkpoints(config.trainer).folder):
            config = replace(config, trainer=replace(config.trainer, resume_mode="auto"))


class _Job:
    """One attempt at a run: the parts that training and validation both need."""

    def __init__(self, plan: RunPlan, resources: ExitStack) -> None:
        config = self._config = plan.config
        self._layout, self._passes, self._resources = plan.layout, plan.passes, resources
        self._tokenizer = load_tokenizer(config.actor_rollout_ref.model)
        self._load_vision()
        self._agents = resources.enter_context(closing(Agents(config, self._tokenizer)))
        function = resources.enter_context(closing(start_reward_function(config)))
        self._manager = build_reward_manager(config, self._tokenizer, function)
        if isinstance(self._manager, AbstractRewardManager):
            resources.callback(self._manager.close)
        padding = (self._tokenizer.pad_token_id, self._tokenizer.eos_token_id, 0)
        self._pad_token_id = next(token for token in padding if token is not None)
        self._rules = Scorer(self._manager, config.reward_model, self._pad_token_id)
        self._escapes = config.actor_rollout_ref.rollout.agent.escape_control_tokens
        self._tool_format = config.actor_rollout_ref.rollout.multi_turn.format
        reward = config.reward_model
        self._reward_inputs = RewardInputs(reward, self._tokenizer, self._escapes) if reward.enable else None
        self._validates_by_rules = True
        self._make_room: Callable[[], None] = lambda: None  # It suspends the engine, once there is one.
        self.owns_directory = False

    def _load_vision(self) -> None:
        model = self._config.actor_rollout_ref.model
        self._vision = loaded[0] if (loaded := load_vision(model, self._config.data)) else None
        if loaded:
            self._tokenizer.chat_template = processor_template(model) or self._tokenizer.chat_template

    def _records(self, training: bool) -> list[Record]:
        """Read a data set. If it has images, the models will be built to take them."""
        records, data = load_records(self._config.data, training), self._config.data
        if shown := next((record for record in records if has_images([record], data)), None):
            self._config = self._config.showing_images()
            try:
                self._load_vision()
            except ConfigError as error:
                raise ConfigError(f"{shown.place} has images. {error}") from None
        return records

    def validate(self) -> Metrics:
        dataset, directory = self._dataset(self._records(training=False), training=False), self._directory()
        prepare_manager(self._manager)
        step, actor = directory.first_step, None
        if directory.resume or self._config.actor_rollout_ref.model.lora_adapter_path:
            actor = self._role(ACTOR)
            if resume := directory.resume:
                actor.workers.load_state(resume.folder / "actor", with_optimizer=False)
                check_origin(resume.folder, resume.state, self._config, "actor", actor.workers.origin())
        rollout = self._rollout(actor, self._rules)
        if actor:
            self._give_weights(rollout, actor, step)
        validator, report = self._validator(dataset, rollout), self._reporter(directory, total_steps=step)
        with self._launcher.watching():
            report.metrics(step, metrics := validator.validate(step, report))
        return metrics

    def train(self) -> Metrics:
        records = self._records(training=True)
        for_validation = self._records(training=False) if self._config.data.val_files else None
        config, dataset = self._config, self._dataset(records, training=True)
        sampler, total_steps = self._sampler(len(dataset))
        validation_set = None if for_validation is None else self._dataset(for_validation, training=False)
        directory = self._directory()
        prepare_manager(self._manager)
        if config.trainer.export_final or config.trainer.save_freq > 0:
            self._launcher.check_shared(directory.checkpoints.folder)

        learner = self._learner(total_steps)
        rollout = self._rollout(learner.actor, self._scorer)
        collector = Collector(config, dataset, sampler, rollout, configured_filters(config, learner.final_rewards))
        state = RunState(config, directory.checkpoints, learner, collector)
        if directory.resume:
            state.restore(directory.resume.folder, directory.resume.state)
        self._give_weights(rollout, learner.actor, directory.first_step)

        validator = self._validator(validation_set, rollout) if validation_set else None
        report = self._reporter(directory, total_steps)
        self.owns_directory = True
        parts = (rollout, collector, learner, validator, state, report, self._profiling)
        trainer = Trainer(config, *parts, self._layout.workers, directory.first_step, self._launcher.watching)
        with rollout.stop.listening(), state.finishing_saves():
            metrics = trainer.fit(directory.logged())
            if config.trainer.export_final:
                logger.info(f"The trained model is in {state.export_final()}")
        return metrics

    def _dataset(self, records: list[Record], training: bool) -> PromptDataset:
        remark = None
        check_rows_suit_manager(records, self._manager, self._config.data.prompt_key)
        unrewarded = [record for record in records if self._agent_gives_rewards(record) is False]
        if not self._reward_inputs:
            remark = check_rows_can_be_scored(unrewarded, self._config)
        elif not training:
            self._validates_by_rules = rules_can_validate(records, self._config)
            remark = f"The reward {'function' if self._validates_by_rules else 'model'} scores them."
        has_own_reward = self._reward_inputs or self._config.custom_reward_function.path
        if has_own_reward and all(map(self._agent_gives_rewards, records)):
            remark = (
                f"The agent rewards them all, so the reward {'model' if self._reward_inputs else 'function'} is unused."
            )
        dataset = PromptDataset(
            records,
            self._tokenizer,
            self._config.data,
            lambda row: self._agents.for_row(row).prompt_tools(),
            self._vision,
            self._tool_format,
        )
        dropped = f", after leaving out {dataset.dropped:,} that are too long" if dataset.dropped else ""
        if dataset.image_tokens:
            remark = f"A row's images take up to {dataset.image_tokens:,} tokens. {remark or ''}"
        kind = "Training" if training else "Validation"
        logger.info(f"{kind} data: {len(dataset):,} prompts{dropped}. {remark or ''}".strip())
        return dataset

    def _agent_gives_rewards(self, record: Record) -> bool | None:
        try:
            return self._agents.for_row(record.fields).gives_rewards
        except ConfigError as error:
            raise DataError(f"{record.place}: agent_name: {error}") from None

    def _sampler(self, rows: int) -> tuple[PromptSampler, int]:
        data, trainer = self._config.data, self._config.trainer
        seed = trainer.seed if data.seed is None else data.seed
        sampler = PromptSampler(rows, data.train_batch_size, trainer.total_epochs, data.shuffle, seed)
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
        if step not in self._config.trainer.profile_steps:
            return nullcontext()
        return self._launcher.profiling(Checkpoints(self._config.trainer).folder / "profile" / f"step_{step}")

    def _role(self, spec: RoleSpec, *arguments: Any) -> Role:
        worker_class = import_object(*spec.worker.rsplit(":", 1))
        started = Role(self._launcher.start(spec.name, worker_class, *arguments), self._config.data.max_response_length)
        if self._layout.roles[spec.name].pool == self._layout.engine_pool:
            started.before_pass = lambda: self._make_room()
        return started

    def _learner(self, total_steps: int) -> Learner:
        config, specs = self._config, roles_with_models(self._config)
        actor = self._role(ACTOR)
        reference = self._role(REFERENCE) if REFERENCE in specs else actor if config.needs_reference else None
        critic = self._role(CRITIC) if CRITIC in specs else None
        others = {spec.name: self._role(spec, spec.name) for spec in specs if spec.name in self._passes.of_other_roles}
        return Learner(config, self._passes, total_steps, actor, reference, critic, Advantages(config), others)

    @cached_property
    def _scorer(self) -> Scorer:
        """The scorer for training episodes."""
        if not self._reward_inputs:
            return self._rules
        role = self._role(REWARD_MODEL, self._reward_inputs.marks_response)
        learned = LearnedReward(self._reward_inputs, role, self._passes.reward_model)
        return Scorer(self._manager, self._config.reward_model, self._pad_token_id, learned.score)

    def _validator(self, dataset: PromptDataset, rollout: Rollout) -> Validator:
        return Validator(self._config, dataset, rollout, self._rules if self._validates_by_rules else self._scorer)

    def _rollout(self, actor: Role | None, scorer: Scorer) -> Rollout:
        """Start the engine and the episodes' event loop. Without an actor, the engine reads the weights itself."""
        config, model = self._config, self._config.actor_rollout_ref.model
        if reason := why_not_packed(model, load_model_config(model)):
            logger.info(f"This model takes the plain path, in padded batches that share no tokens, because {reason}.")
        setup = EngineSetup(config=config, layout=self._layout, tokenizer=self._tokenizer, weights_follow=bool(actor))
        engine = self._launcher.start_engine(setup, actor.workers if actor else None)
        renderer = PromptRenderer(self._tokenizer, config.data, None, self._escapes, self._vision, self._tool_format)
        rollout = Rollout(config, engine, self._agents, scorer, end_token_ids(model, self._tokenizer), renderer)
        self._make_room = rollout.make_room
        return self._resources.enter_context(closing(rollout))

    @staticmethod
    def _give_weights(rollout: Rollout, actor: Role, version: int) -> None:
        rollout.suspend()
        rollout.resume_with(ActorWeights(actor.workers), version)

    def _reporter(self, directory: RunDirectory, total_steps: int) -> Reporter:
        metrics = directory.begin()
        info = RunInfo(self._config, metrics.path.parent, directory.first_step, total_steps)
        tracker = self._resources.enter_context(Tracker(info, metrics))
        return Reporter(self._config, tracker, self._tokenizer, MismatchAlarm(self._config, self._layout))
