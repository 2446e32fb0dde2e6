"""The value model that GAE needs."""

import torch
from torch import Tensor

from hpo.algorithms.losses import compute_value_loss
from hpo.algorithms.masked import masked_mean
from hpo.batch.batch import Batch
from hpo.config.schema import Config
from hpo.errors import ConfigError
from hpo.models.loading import has_score_head, load_model_config, load_tokenizer
from hpo.models.sliced_loading import SlicedLoader
from hpo.models.token_models import Rows, ValueModel
from hpo.plan.layout import Layout
from hpo.protocol import DataProto
from hpo.single_controller.base.decorator import Dispatch, register
from hpo.workers.model_worker import MicroBatch
from hpo.workers.trained_worker import MicroLoss, TrainedWorker


class CriticWorker(TrainedWorker):
    role = "critic"
    loss_metric = "critic/vf_loss"

    def __init__(self, config: Config, layout: Layout) -> None:
        model, policy = config.critic_model, config.actor_rollout_ref.model
        if model.path != policy.path and load_tokenizer(model).get_vocab() != load_tokenizer(policy).get_vocab():
            raise ConfigError(
                "critic.model.path must have the actor's tokenizer, since it reads the actor's token ids."
            )
        super().__init__(config, layout, model, config.critic)

    def _build(self, load: SlicedLoader, stored: torch.dtype, computed: torch.dtype) -> ValueModel:
        settings = self._model_config
        # A critic that starts from a reward model keeps that model's head.
        model = load(settings, stored, "score" if has_score_head(load_model_config(settings)) else None)
        self._choose_trained_weights(model.base_model)
        if head := getattr(model, "score", None):
            load.read_now(head)
        return ValueModel(model.base_model, computed, head)

    @register(Dispatch.DP_COMPUTE)
    def compute_values(self, data: DataProto) -> DataProto:
        return self._infer(data, self._forward)

    def _forward(self, rows: Rows) -> dict[str, Tensor]:
        return {Batch.values: self.module(rows)}

    def loss_columns(self) -> tuple[str, ...]:
        return Batch.episode_tokens, Batch.values, Batch.returns

    def _loss(self, micro: MicroBatch) -> MicroLoss:
        predicted, mask = self.module(micro.rows), micro.rows.mask
        loss, clipped = compute_value_loss(
            predicted,
            micro.padded(Batch.returns),
            micro.padded(Batch.values),
            mask,
            self.config.critic.cliprange_value,
            self.config.actor_rollout_ref.actor.loss_agg_mode,
            micro.totals(),
        )
        means = {"critic/vf_clipfrac": clipped.item(), "critic/vpred_mean": masked_mean(predicted, mask).item()}
        return MicroLoss(loss, {"critic/vf_loss": loss.item()}, means)
