"""The loss on SFT's validation rows."""

from dataclasses import dataclass

import numpy as np

from hpo.batch.batch import Batch
from hpo.batch.building import build_batch
from hpo.batch.groups import Group
from hpo.plan.passes import Batching
from hpo.plan.roles import ACTOR
from hpo.runtime.stopping import StopRequest
from hpo.sft.dataset import ChatDataset
from hpo.tracking.logger import Metrics
from hpo.trainer.report.metrics import timed
from hpo.trainer.report.reporter import Reporter
from hpo.workers.role import Role


@dataclass
class LossValidator:
    """Takes the mean over every reply token of every row, so that no batch size changes the result."""

    dataset: ChatDataset
    actor: Role
    batching: Batching
    batch_size: int
    stop: StopRequest

    def validate(self, step: int, report: Reporter) -> Metrics:
        metrics: Metrics = {}
        total, tokens, rows = 0.0, 0, range(len(self.dataset))
        with timed(metrics, "testing"):
            for start in rows[:: self.batch_size]:
                self.stop.check()
                own = rows[start : start + self.batch_size]
                samples = self.dataset.samples(own, (f"val-{row}" for row in own))
                batch = build_batch([Group(sample.uid, [sample]) for sample in samples])
                batch.union(self.actor.infer(ACTOR.method, batch, self.batching))
                log_probs = batch.trained_values(Batch.log_probs)
                total, tokens = total - float(log_probs.sum(dtype=np.float64)), tokens + len(log_probs)
        return metrics | {"val/loss": total / tokens, "val/tokens": tokens, "val/rows": len(rows)}
