"""The policy that is being trained."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from hpo.algorithms.aggregation import agg_loss, policy_loss_share
from hpo.algorithms.correction import rollout_correction
from hpo.algorithms.kl import kl_penalty
from hpo.algorithms.losses import get_policy_loss_fn
from hpo.config.layout import Layout
from hpo.config.schema import Config
from hpo.errors import CheckpointError, ConfigError
from hpo.models import lora
from hpo.models.exporting import DESCRIPTION_FOLDER, describe_model, export_model
from hpo.models.sharding import gather
from hpo.models.token_models import PolicyModel, Rows
from hpo.protocol import DataProto
from hpo.seeding import derive_seed
from hpo.single_controller.base.decorator import Dispatch, Execute, register
from hpo.workers.model_worker import Load, MicroBatch
from hpo.workers.trained_worker import MicroLoss, TrainedWorker


class ActorWorker(TrainedWorker):
    role = "actor"
    loss_metric = "actor/pg_loss"

    def __init__(self, config: Config, layout: Layout) -> None:
        roles = config.actor_rollout_ref
        super().__init__(config, layout, roles.model, roles.actor)
        if roles.model.uses_lora and self.world_size > 1:
            self._check_split("reference")
        self._policy_loss = get_policy_loss_fn(roles.actor.policy_loss.loss_mode)
        self._correction = correction = config.algorithm.rollout_correction
        self._is_weighted = bool(correction.level or (correction.bypass_mode and correction.rollout_rs))
        if self._is_weighted and "rollout_is_weights" not in inspect.signature(self._policy_loss).parameters:
            raise ConfigError(
                f"Rollout correction needs the {roles.actor.policy_loss.loss_mode} loss to take rollout_is_weights."
            )
        # A loss written for verl expects numbers on both sides.
        unset = [side for side in ("clip_ratio_low", "clip_ratio_high") if roles.actor[side] is None]
        self._loss_config = replace(roles.actor, **dict.fromkeys(unset, roles.actor["clip_ratio"]))

    def _build(self, load: Load, stored: torch.dtype, computed: torch.dtype) -> PolicyModel:
        model = load(self._model_config, stored)
        if self._model_config.uses_lora:
            lora.add_adapter(model, self._model_config, derive_seed(self.config.trainer.seed, "lora", self.role))
        return PolicyModel(model, computed)

    @register(Dispatch.DP_COMPUTE)
    def compute_log_prob(self, data: DataProto) -> DataProto:
        return self._infer(data, self._forward)

    @register(Dispatch.DP_COMPUTE)
    def compute_ref_log_prob(self, data: DataProto) -> DataProto:
        """With LoRA, the actor is its own reference."""
        with lora.adapter_off(self.module.model):
            return self._infer(data, lambda rows: {"ref_log_prob": self._forward(rows)["log_probs"]})

    def _forward(self, rows: Rows) -> dict[str, Tensor]:
        log_probs, entropy = self.module(rows, self.config.actor_rollout_ref.rollout.temperature)
        return {"log_probs": log_probs, "entropy": entropy}

    def _loss(self, micro: MicroBatch) -> MicroLoss:
        actor, totals = self._loss_config, micro.totals()
        totals = replace(totals, response_length=actor.loss_scale_factor or totals.response_length)
        outputs = self._forward(micro.rows)
        log_probs, mask, mode = outputs["log_probs"], micro.rows.mask.long(), actor.loss_agg_mode
        tensors = {"log_prob": log_probs, "advantages": micro.padded("advantages"), "response_mask": mask}
        tensors |= self._old_policy(micro, log_probs.detach())
        if "chosen" in micro.data.non_tensor_batch:
            tensors["chosen"] = micro.padded("chosen")
        loss, means = policy_loss_share(self._policy_loss, tensors, mode, actor, totals)
        shares = {"actor/pg_loss": loss.item()}
        if actor.entropy_coeff:
            loss = loss - actor.entropy_coeff * agg_loss(outputs["entropy"], mask, mode, totals)
        if actor.use_kl_loss:
            kl = agg_loss(kl_penalty(log_probs, micro.padded("ref_log_prob"), actor.kl_loss_type), mask, mode, totals)
            loss = loss + actor.kl_loss_coef * kl
            shares["actor/kl_loss"] = kl.item()
        return MicroLoss(loss, shares, means, outputs)

    def _old_policy(self, micro: MicroBatch, current: Tensor) -> dict[str, Tensor]:
        """What the policy loss measures its ratio against, and any weights of rollout correction."""
        columns, settings = micro.data.non_tensor_batch, self._correction
        old = micro.padded("old_log_probs") if "old_log_probs" in columns and not settings.bypass_mode else current
        tensors = {"old_log_prob": old}
        if self._is_weighted and settings.needs_whole_batch:
            tensors["rollout_is_weights"] = micro.padded("rollout_is_weights")
        elif self._is_weighted:
            log_ratio, mean = old - micro.padded("rollout_log_probs"), micro.data.meta_info.get("mean_weight")
            weights, kept = rollout_correction(log_ratio, micro.rows.mask, settings, mean=mean)
            tensors["rollout_is_weights"] = weights * kept
        if settings.bypass_mode and settings.loss_type == "ppo_clip":
            sampled_at = micro.padded("rollout_log_probs")
            tensors["old_log_prob"] = torch.where(sampled_at.isnan(), current, sampled_at)
        return tensors

    @register(execute_mode=Execute.RANK_ZERO)
    def policy(self) -> Any:
        """The transformers model, if it stays whole on the device, for an engine in this process to decode from."""
        return self.module.model if self.world_size == 1 and not self._offload.config.param_offload else None

    @register(execute_mode=Execute.RANK_ZERO)
    def weight_buckets(self, max_bytes: float | None = None) -> Iterator[dict[str, Tensor]]:
        """Whole weights by their transformers names, at most `max_bytes` at a time unless one alone is larger.

        Any adapter is merged in. All ranks must iterate together, so the controller sends them `ActorWeights`.
        """
        max_bytes = max_bytes or self.config.actor_rollout_ref.rollout.update_weights_bucket_megabytes * 2**20
        bucket, size = dict[str, Tensor](), 0
        for name, weight in lora.merged_weights(self.module.model, partial(gather, device=self.device)):
            if bucket and size + weight.nbytes > max_bytes:
                yield bucket
                bucket, size = {}, 0
            bucket[name] = weight
            size += weight.nbytes
        yield bucket

    @register(Dispatch.ONE_TO_ALL)
    def save_state(self, folder: Path, contents: list[str]) -> None:
        super().save_state(folder, contents)
        if "model" in contents:  # What `hpo export` needs besides the weights.
            with _writing(folder):
                self._save_adapter(folder)
                if self.rank == 0:
                    describe_model(self.module.model, self._model_config, folder / DESCRIPTION_FOLDER)

    @register(Dispatch.ONE_TO_ALL)
    def export(self, folder: Path) -> None:
        """Write the policy for transformers. With LoRA it is merged, and the adapter is in a folder beside it."""
        weights = {
            name: each.cpu() for bucket in self.weight_buckets() for name, each in bucket.items() if not self.rank
        }
        with _writing(folder):
            self._save_adapter(folder)
            if self.rank == 0:
                export_model(self._model_config, weights, folder)

    def _save_adapter(self, folder: Path) -> None:
        model = self.module.model
        weights = {name: gather(each, self.device) for name, each in lora.adapter_weights(model).items()}
        if weights and self.rank == 0:
            lora.save_adapter(model, weights, folder / lora.ADAPTER_FOLDER)


@dataclass(frozen=True)
class ActorWeights:
    """The buckets of whichever actor is in the process that iterates. Sent to a worker, the group becomes that."""

    actor: Any

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        return self.actor.weight_buckets()


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"Cannot write {folder}: {error}") from error
