"""The policy under supervised fine-tuning."""

from hpo.algorithms.aggregation import agg_loss
from hpo.algorithms.masked import masked_mean
from hpo.batch.batch import Batch
from hpo.workers.actor import ActorWorker
from hpo.workers.model_worker import MicroBatch
from hpo.workers.trained_worker import MicroLoss


class SupervisedActorWorker(ActorWorker):
    loss_metric = "train/loss"

    def loss_columns(self) -> tuple[str, ...]:
        return (Batch.episode_tokens,)

    def _loss(self, micro: MicroBatch) -> MicroLoss:
        outputs, mask = self._forward(micro.rows), micro.rows.mask
        loss = agg_loss(-outputs[Batch.log_probs], mask, "token-mean", micro.totals())
        entropy = masked_mean(outputs[Batch.entropy], mask).item()
        return MicroLoss(loss, {self.loss_metric: loss.item()}, {"actor/entropy": entropy})
