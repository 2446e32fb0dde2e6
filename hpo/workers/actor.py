"""The policy that is being trained."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from hpo.algorithms.aggregation import agg_loss
from hpo.algorithms.kl import kl_penalty
from hpo.algorithms.losses import get_policy_loss_fn, policy_loss_share
from hpo.config.layout import Layout
from hpo.config.schema import Config
from hpo.models.loading import export_model, load_tokenizer
from hpo.models.token_models import PolicyModel, Rows
from hpo.protocol import DataProto
from hpo.single_controller.base.decorator import Dispatch, Execute, register
from hpo.workers.model_worker import MicroBatch
from hpo.workers.trained_worker import MicroLoss, TrainedWorker

_BUCKET_BYTES = 256 << 20


class ActorWorker(TrainedWorker):
    metric_prefix = "actor"
    loss_metric = "actor/pg_loss"

    def __init__(self, config: Config, layout: Layout) -> None:
        super().__init__(config, layout)
        roles = config.actor_rollout_ref
        self.module = PolicyModel(*self._load(roles.model, roles.actor.fsdp_config))
        self._prepare_training(roles.model, roles.actor.optim, roles.actor.grad_clip)
        self._policy_loss = get_policy_loss_fn(roles.actor.policy_loss.loss_mode)
        # A loss written for verl expects numbers on both sides.
        unset = [side for side in ("clip_ratio_low", "clip_ratio_high") if roles.actor[side] is None]
        self._loss_config = replace(roles.actor, **dict.fromkeys(unset, roles.actor["clip_ratio"]))

    @register(Dispatch.DP_COMPUTE)
    def compute_log_prob(self, data: DataProto) -> DataProto:
        return self._infer(data, self._forward)

    def _forward(self, rows: Rows) -> dict[str, Tensor]:
        log_probs, entropy = self.module(rows, self.config.actor_rollout_ref.rollout.temperature)
        return {"log_probs": log_probs, "entropy": entropy}

    def _loss(self, micro: MicroBatch) -> MicroLoss:
        actor, totals = self._loss_config, micro.totals()
        outputs = self._forward(micro.rows)
        log_probs, mask, mode = outputs["log_probs"], micro.rows.mask.long(), actor.loss_agg_mode
        has_old = "old_log_probs" in micro.data.non_tensor_batch
        tensors = {
            "old_log_prob": micro.padded("old_log_probs") if has_old else log_probs.detach(),
            "log_prob": log_probs,
            "advantages": micro.padded("advantages"),
            "response_mask": mask,
        }
        loss, means = policy_loss_share(self._policy_loss, tensors, mode, actor, totals)
        shares = {"actor/pg_loss": loss.item()}
        if actor.entropy_coeff:
            loss = loss - actor.entropy_coeff * agg_loss(outputs["entropy"], mask, mode, totals)
        if actor.use_kl_loss:
            kl = agg_loss(kl_penalty(log_probs, micro.padded("ref_log_prob"), actor.kl_loss_type), mask, mode, totals)
            loss = loss + actor.kl_loss_coef * kl
            shares["actor/kl_loss"] = kl.item()
        return MicroLoss(loss, shares, means, outputs)

    @register(execute_mode=Execute.RANK_ZERO)
    def policy(self) -> Any:
        """The transformers model itself, for an engine in the same process to decode from."""
        return self.module.model

    @register(execute_mode=Execute.RANK_ZERO)
    def weight_buckets(self, max_bytes: int = _BUCKET_BYTES) -> Iterator[dict[str, Tensor]]:
        """The weights by their transformers names, at most `max_bytes` at a time unless one alone is larger."""
        bucket, size = dict[str, Tensor](), 0
        for name, parameter in self.module.model.named_parameters():
            if bucket and size + parameter.nbytes > max_bytes:
                yield bucket
                bucket, size = {}, 0
            bucket[name] = parameter.detach()
            size += parameter.nbytes
        yield bucket

    @register(Dispatch.ONE_TO_ALL)
    def export(self, folder: Path) -> None:
        export_model(self.module.model, load_tokenizer(self.config.actor_rollout_ref.model), folder)
