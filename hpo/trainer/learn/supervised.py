"""The learning half of a step of SFT, which is one update and nothing before it."""

import numpy as np

from hpo.batch.batch import Batch
from hpo.tracking.logger import Metrics
from hpo.trainer.learn.learner import Learner

_VERLS_NAMES = {"actor/grad_norm": "train/grad_norm", "actor/lr": "train/lr", "perf/mfu": "train/mfu"}


class SupervisedLearner(Learner):
    def estimate_advantages(self, batch: Batch, step: int, metrics: Metrics) -> None:
        """Every reply counts alike, so there is nothing to estimate."""

    def update(self, batch: Batch, step: int, metrics: Metrics) -> None:
        self._update_actor(batch, np.ones(len(batch), dtype=bool), step, metrics)
        for name, in_sft in _VERLS_NAMES.items():
            metrics[in_sft] = metrics.pop(name)
