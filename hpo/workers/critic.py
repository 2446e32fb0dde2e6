"""The value model that GAE needs."""

from dataclasses import replace

from hpo.algorithms.losses import compute_value_loss
from hpo.algorithms.masked import masked_mean
from hpo.config.layout import Layout
from hpo.config.schema import Config
from hpo.errors import ConfigError
from hpo.models.loading import load_tokenizer
from hpo.models.token_models import ValueModel
from hpo.protocol import DataProto
from hpo.single_controller.base.decorator import Dispatch, register
from hpo.workers.model_worker import MicroBatch
from hpo.workers.trained_worker import MicroLoss, TrainedWorker


class CriticWorker(TrainedWorker):
    metric_prefix = "critic"
    loss_metric = "critic/vf_loss"

    def __init__(self, config: Config, layout: Layout) -> None:
        super().__init__(config, layout)
        critic, policy = config.critic, config.actor_rollout_ref.model
        model = critic.model
        if model.path is None:
            model = replace(
                model,
                path=policy.path,
                trust_remote_code=model.trust_remote_code or policy.trust_remote_code,
                override_config=policy.override_config | model.override_config,
            )
        elif load_tokenizer(model).get_vocab() != load_tokenizer(policy).get_vocab():
            raise ConfigError(
                "critic.model.path must have the actor's tokenizer, since it reads the actor's token ids."
            )
        self.module = ValueModel(*self._load(model, critic.fsdp_config, with_head=False))
        self._prepare_training(model, critic.optim, critic.grad_clip)

    @register(Dispatch.DP_COMPUTE)
    def compute_values(self, data: DataProto) -> DataProto:
        return self._infer(data, lambda rows: {"values": self.module(rows)})

    def _loss(self, micro: MicroBatch) -> MicroLoss:
        predicted, mask = self.module(micro.rows), micro.rows.mask
        loss, clipped = compute_value_loss(
            predicted,
            micro.padded("returns"),
            micro.padded("values"),
            mask,
            self.config.critic.cliprange_value,
            self.config.actor_rollout_ref.actor.loss_agg_mode,
            micro.totals(),
        )
        means = {"critic/vf_clipfrac": clipped.item(), "critic/vpred_mean": masked_mean(predicted, mask).item()}
        return MicroLoss(loss, {"critic/vf_loss": loss.item()}, means)
