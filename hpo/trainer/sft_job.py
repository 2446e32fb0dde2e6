"""Building the parts of supervised fine-tuning."""

import logging
from dataclasses import replace

from hpo.config.sft_schema import DEFAULT_BATCH, SFTConfig
from hpo.data.chats import REPLIES
from hpo.data.readers import Record
from hpo.errors import DataError
from hpo.models.loading import end_token_ids
from hpo.plan.roles import ACTOR
from hpo.runtime.stopping import StopRequest
from hpo.sft.collector import ChatCollector
from hpo.sft.dataset import ChatDataset
from hpo.tracking.logger import Metrics
from hpo.trainer.job import Job
from hpo.trainer.learn.advantages import Advantages
from hpo.trainer.learn.supervised import SupervisedLearner
from hpo.trainer.loop import Trainer
from hpo.trainer.sft_validation import LossValidator
from hpo.workers.role import Role

logger = logging.getLogger(__name__)

_ACTOR = replace(ACTOR, worker="hpo.workers.supervised_actor:SupervisedActorWorker")


class SFTJob(Job):
    _config: SFTConfig

    def run(self) -> Metrics:
        return self._validate() if self._config.trainer.val_only else self._train()

    def _validate(self) -> Metrics:
        dataset, directory = self._dataset(self._records(training=False), "Validation"), self._directory()
        validator = self._validator(dataset, self._trained_actor(directory.resume, _ACTOR), StopRequest())
        return self._validate_once(validator, directory)

    def _train(self) -> Metrics:
        records = self._records(training=True)
        for_validation = self._records(training=False) if self._config.data.val_files else None
        if self._config.data.min_score is not None and not any(each.fields[REPLIES].is_sampled for each in records):
            raise DataError("data.min_score is for the samples of `hpo generate`, and data.train_files has none.")
        dataset = self._dataset(records, "Training")
        validation_set = None if for_validation is None else self._dataset(for_validation, "Validation")
        if len(dataset) < self._config.data.train_batch_size == DEFAULT_BATCH:
            logger.info(f"That is less than a batch of {DEFAULT_BATCH}, so each step takes all the rows.")
            self._config = replace(self._config, data=replace(self._config.data, train_batch_size=len(dataset)))
        sampler, total_steps = self._sampler(dataset)
        config = self._config = self._with_frequencies(sampler.batches_per_epoch, total_steps)
        directory, stop = self._directory(), StopRequest()
        self._check_shared(directory)

        actor = self._role(_ACTOR)
        self._say_if_not_packed()
        learner = SupervisedLearner(config, self._passes, total_steps, actor, None, None, Advantages(config))
        collector = ChatCollector(dataset, sampler, config.data.train_batch_size, stop)
        state = self._state(directory, learner, collector)
        validator = self._validator(validation_set, actor, stop) if validation_set else None
        parts = (None, collector, learner, validator, state, self._reporter(directory, total_steps), self._profiling)
        trainer = Trainer(config, *parts, self._layout.workers, directory.first_step, self._launcher.watching)
        return self._fit(trainer, directory, stop)

    def _with_frequencies(self, epoch: int, total_steps: int) -> SFTConfig:
        """Return the config with its frequencies in steps. As in verl, the last step always validates and saves."""
        trainer = self._config.trainer

        def steps(every: int, each_epoch: bool) -> int:
            return epoch if each_epoch else every if every > 0 else total_steps

        saves = bool(self._config.actor_rollout_ref.actor.checkpoint.save_contents)
        save_freq = steps(trainer.save_freq, trainer.save_each_epoch) if saves else -1
        test_freq = steps(trainer.test_freq, trainer.test_each_epoch)
        return replace(self._config, trainer=replace(trainer, save_freq=save_freq, test_freq=test_freq))

    def _dataset(self, records: list[Record], kind: str) -> ChatDataset:
        ends = end_token_ids(self._config.actor_rollout_ref.model, self._tokenizer)
        dataset = ChatDataset(records, self._tokenizer, self._config.data, ends, self._vision, self._tool_format)
        self._describe_data(dataset, kind, "chats")
        return dataset

    def _validator(self, dataset: ChatDataset, actor: Role, stop: StopRequest) -> LossValidator:
        data = self._config.data
        batch_size = data.val_batch_size or data.train_batch_size
        return LossValidator(dataset, actor, self._passes.actor.batching, batch_size, stop)
