"""Building a run's parts from its configuration. Whatever can fail quickly comes before a model is loaded."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import torch

from hpo.agents import SingleTurnAgent
from hpo.config.layout import Layout
from hpo.config.passes import Passes
from hpo.config.schema import Config
from hpo.config.validation import unknown_parts
from hpo.data.dataset import PromptDataset, load_records
from hpo.data.sampler import PromptSampler
from hpo.errors import ConfigError
from hpo.models.loading import end_token_ids, load_model_config, load_tokenizer, why_not_packed
from hpo.plugins import import_plugins
from hpo.seeding import seed_global_generators
from hpo.single_controller import InlineWorkerGroup
from hpo.tracking import Tracker
from hpo.tracking.logger import RunInfo
from hpo.trainer.advantages import Advantages
from hpo.trainer.collector import Collector
from hpo.trainer.group_filters import VariedGroups
from hpo.trainer.learner import Learner
from hpo.trainer.loop import Trainer
from hpo.trainer.reporter import Reporter
from hpo.trainer.reward_setup import build_reward_manager, check_rows_can_be_scored, start_reward_function
from hpo.trainer.roles import Role
from hpo.trainer.rollout import Rollout
from hpo.trainer.run_directory import RunDirectory, open_run_directory
from hpo.trainer.run_state import RunState
from hpo.trainer.scoring import Scorer
from hpo.trainer.validation import Validator
from hpo.workers.actor import ActorWorker
from hpo.workers.critic import CriticWorker
from hpo.workers.reference import ReferenceWorker
from hpo.workers.rollout import EngineSetup, get_engine_cls


def run(config: Config, layout: Layout, passes: Passes) -> None:
    import_plugins(config.plugins)
    if unknown := list(unknown_parts(config)):
        raise ConfigError("\n".join(unknown))
    seed_global_generators(config.trainer.seed, "start")
    with ExitStack() as resources:
        resources.enter_context(_reproducible_on_cpu(layout))
        job = _Job(config, layout, resources)
        if config.trainer.val_only:
            job.validate()
        else:
            job.train(passes)


class _Job:
    """The parts that training and validation both need."""

    def __init__(self, config: Config, layout: Layout, resources: ExitStack) -> None:
        self._config, self._layout, self._resources = config, layout, resources
        self._tokenizer = load_tokenizer(config.actor_rollout_ref.model)
        function = resources.enter_context(closing(start_reward_function(config)))
        manager = build_reward_manager(config, self._tokenizer, function)
        padding = (self._tokenizer.pad_token_id, self._tokenizer.eos_token_id, 0)
        self._scorer = Scorer(manager, config.reward_model, next(token for token in padding if token is not None))

    def validate(self) -> None:
        dataset, directory = self._dataset(training=False), self._directory()
        actor = self._role(ActorWorker)
        if directory.resume:
            actor.workers.load_state(directory.resume.folder / "actor", with_optimizer=False)
        rollout, step = self._rollout(actor), directory.first_step
        self._give_weights(rollout, actor, step)
        report = self._reporter(directory, total_steps=step)
        report.metrics(step, Validator(self._config, dataset, rollout).validate(step, report))

    def train(self, passes: Passes) -> None:
        config, filtering = self._config, self._config.algorithm.filter_groups
        dataset = self._dataset(training=True)
        sampler, total_steps = self._sampler(len(dataset))
        validation_set = self._dataset(training=False) if config.data.val_files else None
        directory = self._directory()

        actor = self._role(ActorWorker)
        reference = self._role(ReferenceWorker) if config.needs_reference else None
        critic = self._role(CriticWorker) if config.needs_critic else None
        learner = Learner(config, passes, total_steps, actor, reference, critic, Advantages(config))
        rollout = self._rollout(actor)
        collector = Collector(
            config, dataset, sampler, rollout, VariedGroups(filtering.metric) if filtering.enable else None
        )
        state = RunState(config, directory.checkpoints, learner, collector)
        if directory.resume:
            state.restore(directory.resume.folder, directory.resume.state)
        self._give_weights(rollout, actor, directory.first_step)

        validator = Validator(config, validation_set, rollout) if validation_set else None
        report = self._reporter(directory, total_steps)
        Trainer(config, rollout, collector, learner, validator, state, report, directory.first_step).fit()
        if config.trainer.export_final:
            print(f"The trained model is in {state.export_final()}")

    def _dataset(self, training: bool) -> PromptDataset:
        records = load_records(self._config.data, training)
        remark = check_rows_can_be_scored(records, self._config)
        dataset = PromptDataset(records, self._tokenizer, self._config.data)
        dropped = f", after leaving out {dataset.dropped:,} that are too long" if dataset.dropped else ""
        kind = "Training" if training else "Validation"
        print(f"{kind} data: {len(dataset):,} prompts{dropped}. {remark or ''}".strip())
        return dataset

    def _sampler(self, rows: int) -> tuple[PromptSampler, int]:
        data, trainer = self._config.data, self._config.trainer
        seed = trainer.seed if data.seed is None else data.seed
        sampler = PromptSampler(rows, data.train_batch_size, trainer.total_epochs, data.shuffle, seed)
        available = sampler.batches_per_epoch * trainer.total_epochs
        total_steps = min(trainer.total_training_steps or available, available)
        cut_short = ", where trainer.total_epochs ends" if total_steps < (trainer.total_training_steps or 0) else ""
        print(f"Steps: {sampler.batches_per_epoch:,} an epoch, {total_steps:,} in all{cut_short}.")
        return sampler, total_steps

    def _directory(self) -> RunDirectory:
        directory = self._resources.enter_context(open_run_directory(self._config))
        if directory.resume:
            action = "Validating the weights of" if self._config.trainer.val_only else "Resuming from"
            print(f"{action} {directory.resume.folder}. To use model.path's, set trainer.resume_mode=disable.")
        return directory

    def _role(self, worker_class: type) -> Role:
        workers = InlineWorkerGroup(worker_class, self._config, self._layout)
        self._resources.callback(workers.shutdown)
        return Role(workers, self._config.data.max_response_length)

    def _rollout(self, actor: Role) -> Rollout:
        config, model = self._config, self._config.actor_rollout_ref.model
        if reason := why_not_packed(model, load_model_config(model)):
            print(f"This model takes the plain path, one row at a time, because {reason}.")
        setup = EngineSetup(
            config=config, layout=self._layout, tokenizer=self._tokenizer, actor_model=actor.workers.policy()
        )
        engine = get_engine_cls(self._layout.engine)(setup)
        rollout = Rollout(config, engine, SingleTurnAgent(), self._scorer, end_token_ids(model, self._tokenizer))
        return self._resources.enter_context(closing(rollout))

    @staticmethod
    def _give_weights(rollout: Rollout, actor: Role, version: int) -> None:
        rollout.suspend()
        rollout.resume_with(actor.workers.weight_buckets(), version)

    def _reporter(self, directory: RunDirectory, total_steps: int) -> Reporter:
        metrics = directory.begin()
        info = RunInfo(self._config, metrics.path.parent, directory.first_step, total_steps)
        tracker = self._resources.enter_context(Tracker(info, metrics))
        return Reporter(self._config, tracker, self._tokenizer)


@contextmanager
def _reproducible_on_cpu(layout: Layout) -> Iterator[None]:
    """By default, threads race to add up the gradient of an indexed tensor, as in a mixture of experts."""
    settings: Any = torch.utils.deterministic
    if layout.device != "cpu" or torch.are_deterministic_algorithms_enabled():
        yield
        return
    fills = settings.fill_uninitialized_memory
    settings.fill_uninitialized_memory = False
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
        settings.fill_uninitialized_memory = fills
