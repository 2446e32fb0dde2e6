"""Building the parts of reinforcement learning, and of distillation."""

from hpo.collect.collector import Collector
from hpo.collect.group_filters import configured_filters
from hpo.collect.rollout import Rollout
from hpo.data.dataset import PromptDataset
from hpo.plan.roles import ACTOR, CRITIC, REFERENCE, roles_with_models
from hpo.rewards.setup import prepare_manager
from hpo.tracking.logger import Metrics
from hpo.trainer.learn.advantages import Advantages
from hpo.trainer.learn.learner import Learner
from hpo.trainer.learn.teachers import Teachers, check_teachers
from hpo.trainer.loop import Trainer
from hpo.trainer.sampling_job import SamplingJob
from hpo.trainer.validation import Validator
from hpo.workers.role import Role


class RLJob(SamplingJob):
    def run(self) -> Metrics:
        return self._validate() if self._config.trainer.val_only else self._train()

    def _validate(self) -> Metrics:
        dataset = self._dataset(self._records(training=False), training=False)
        check_teachers(self._config, self._tokenizer, (), dataset.records)
        directory, teachers = self._directory(), None
        prepare_manager(self._manager)
        if self._config.distillation.enabled:
            teachers = Teachers(self._config, self._passes, self._trained_actor(directory.resume), self._other_roles())
        rollout = self._fixed_rollout(directory.resume, self._rules, teachers.student if teachers else None)
        return self._validate_once(self._validator(dataset, rollout, teachers), directory)

    def _train(self) -> Metrics:
        records = self._records(training=True)
        for_validation = self._records(training=False) if self._config.data.val_files else None
        config, dataset = self._config, self._dataset(records, training=True)
        sampler, total_steps = self._sampler(dataset)
        validation_set = None if for_validation is None else self._dataset(for_validation, training=False)
        check_teachers(config, self._tokenizer, dataset.records, validation_set.records if validation_set else ())
        advantages = Advantages(config)  # It checks a plug-in's arguments, so it comes before anything is written.
        directory = self._directory()
        prepare_manager(self._manager)
        self._check_shared(directory)

        learner = self._learner(total_steps, advantages)
        rollout = self._rollout(learner.actor, self._scorer)
        collector = Collector(config, dataset, sampler, rollout, configured_filters(config, learner.final_rewards))
        state = self._state(directory, learner, collector)
        self._give_weights(rollout, learner.actor, directory.first_step)

        validator = self._validator(validation_set, rollout, learner.teachers) if validation_set else None
        parts = (rollout, collector, learner, validator, state, self._reporter(directory, total_steps), self._profiling)
        trainer = Trainer(config, *parts, self._layout.workers, directory.first_step, self._launcher.watching)
        return self._fit(trainer, directory, rollout.stop)

    def _learner(self, total_steps: int, advantages: Advantages) -> Learner:
        config, specs = self._config, roles_with_models(self._config)
        actor = self._role(ACTOR)
        reference = self._role(REFERENCE) if REFERENCE in specs else actor if config.needs_reference else None
        critic = self._role(CRITIC) if CRITIC in specs else None
        others = self._other_roles()
        return Learner(config, self._passes, total_steps, actor, reference, critic, advantages, others)

    def _other_roles(self) -> dict[str, Role]:
        specs = (spec for spec in roles_with_models(self._config) if spec.name in self._passes.of_other_roles)
        return {spec.name: self._role(spec, spec.name) for spec in specs}

    def _validator(self, dataset: PromptDataset, rollout: Rollout, teachers: Teachers | None) -> Validator:
        measure = teachers.validation_loss if teachers else None
        return Validator(self._config, dataset, rollout, self._validation_rules or self._scorer, measure)
