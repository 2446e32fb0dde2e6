"""The policy that is being trained."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import add
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hpo.algorithms import distillation
from hpo.algorithms.aggregation import LossTotals, agg_loss, policy_loss_share
from hpo.algorithms.correction import rollout_correction
from hpo.algorithms.kl import kl_penalty
from hpo.algorithms.losses import get_policy_loss_fn
from hpo.algorithms.masked import masked_mean
from hpo.batch.batch import Batch
from hpo.checkpoint.background_save import writing
from hpo.checkpoint.exporting import DESCRIPTION_FOLDER, describe_model, export_model
from hpo.config.schema import Config
from hpo.engines.engine import engine_dtype
from hpo.errors import ConfigError
from hpo.models import lora
from hpo.models.gathering import gather_all, weight_buckets
from hpo.models.routing import routers_of
from hpo.models.row_routing import ReplayRows
from hpo.models.sliced_loading import SlicedLoader
from hpo.models.token_models import HeadQuery, PolicyModel, Rows
from hpo.plan.layout import Layout
from hpo.plan.precision import export_dtype
from hpo.plugins.parameters import own_parameters
from hpo.protocol import DataProto
from hpo.registry import POLICY_LOSSES
from hpo.single_controller.base.decorator import Dispatch, Execute, register
from hpo.workers.model_worker import MicroBatch
from hpo.workers.trained_worker import MicroLoss, TrainedWorker

_OUTPUTS = (Batch.log_probs, Batch.entropy)


class ActorWorker(TrainedWorker):
    role = "actor"
    loss_metric = "actor/pg_loss"
    replaying_methods = ("compute_log_prob", "update")

    def __init__(self, config: Config, layout: Layout) -> None:
        roles = config.actor_rollout_ref
        super().__init__(config, layout, roles.model, roles.actor)
        if roles.model.uses_lora and self.world_size > 1:
            self._check_split("reference")
        if roles.actor.router_replay.mode != "disabled":
            routers_of(self.module.model)  # A model that has none is refused before anything is sampled.
        self._policy_loss = get_policy_loss_fn(roles.actor.policy_loss.loss_mode)
        loss = roles.actor.policy_loss
        if loss.kwargs and not POLICY_LOSSES.is_own(loss.loss_mode):
            own = own_parameters(self._policy_loss, loss.kwargs, "actor_rollout_ref.actor.policy_loss.kwargs")
            self._policy_loss = partial(self._policy_loss, **own)
        self._correction = correction = config.algorithm.rollout_correction
        self._is_weighted = bool(correction.level or (correction.bypass_mode and correction.rollout_rs))
        takes_weights = "rollout_is_weights" in inspect.signature(self._policy_loss).parameters
        if self._is_weighted and config.learns_from_rewards and not takes_weights:
            raise ConfigError(
                f"Rollout correction needs the {roles.actor.policy_loss.loss_mode} loss to take rollout_is_weights."
            )
        self._distillation = config.distillation.distillation_loss if config.distillation.enabled else None
        if not config.learns_from_rewards and self._distillation:
            self.loss_metric = "distillation/loss"
        traits = roles.actor.policy_loss.traits
        self._declared_columns = (*traits.columns, *traits.numbers, *[Batch.chosen] * traits.chooses_tokens)
        # A loss written for verl expects numbers on both sides.
        unset = [side for side in ("clip_ratio_low", "clip_ratio_high") if roles.actor[side] is None]
        self._loss_config = replace(roles.actor, **dict.fromkeys(unset, roles.actor["clip_ratio"]))

    def _build(self, load: SlicedLoader, stored: torch.dtype, computed: torch.dtype) -> PolicyModel:
        model = load(self._model_config, stored)
        self._choose_trained_weights(model)
        return PolicyModel(model, computed)

    @register(Dispatch.DP_COMPUTE)
    def compute_log_prob(self, data: DataProto) -> DataProto:
        return self._infer(data, self._old_policy_forward)

    @register(Dispatch.DP_COMPUTE)
    def compute_log_prob_and_experts(self, data: DataProto) -> DataProto:
        return self._infer(data, self._old_policy_forward, records_experts=True)

    @register(Dispatch.DP_COMPUTE)
    def compute_ref_log_prob(self, data: DataProto) -> DataProto:
        """Return the reference's log-probs. With LoRA, the reference is the actor with its adapter off."""
        with lora.adapter_off(self.module.model):
            return self._infer(data, lambda rows: {Batch.ref_log_prob: self._forward(rows)[Batch.log_probs]})

    @register(Dispatch.DP_COMPUTE)
    def compute_distillation_loss(self, data: DataProto) -> DataProto:
        def losses(micro: MicroBatch) -> dict[str, Tensor]:
            if not micro.places:
                return self._forward(micro.rows)
            return {Batch.distillation_loss: self._against_teacher(micro)[1].losses}

        return self._infer_micro_batches(data, losses)

    def _run(self, rows: Rows, query: HeadQuery | None = None) -> tuple[Tensor, ...]:
        return self.module(rows, self.config.actor_rollout_ref.rollout.temperature, query)

    def _forward(self, rows: Rows) -> dict[str, Tensor]:
        return dict(zip(_OUTPUTS, self._run(rows), strict=True))

    def _old_policy_forward(self, rows: Rows) -> dict[str, Tensor]:
        if Batch.sum_pi_squared not in self.config.declared_columns:
            return self._forward(rows)
        query = HeadQuery(summarise=lambda log_softmax: log_softmax.mul(2).exp_().sum(-1))
        return dict(zip((*_OUTPUTS, Batch.sum_pi_squared), self._run(rows, query), strict=True))

    def _against_teacher(self, micro: MicroBatch) -> tuple[dict[str, Tensor], distillation.TokenLosses]:
        """Return the outputs of one forward pass, and each token's distance from its teacher."""
        settings = self.config.distillation.distillation_loss
        if not settings.uses_top_k:
            outputs, teacher = self._forward(micro.rows), micro.padded(Batch.distillation_log_probs)
            return outputs, distillation.sampled_token_losses(outputs[Batch.log_probs], teacher, settings)
        ids, teacher = micro.padded(Batch.distillation_top_ids).long(), micro.padded(Batch.distillation_top_log_probs)
        query = HeadQuery(ids, lambda log_softmax: log_softmax.topk(ids.shape[-1]).indices.float())
        log_probs, entropy, own_ids = self._run(micro.rows, query)
        losses = distillation.top_k_losses(log_probs[..., 1:], teacher, settings)
        losses.statistics["overlap_ratio"] = distillation.overlap_ratio(own_ids.long(), ids)
        return {Batch.log_probs: log_probs[..., 0], Batch.entropy: entropy}, losses

    def loss_columns(self) -> tuple[str, ...]:
        correction, of_rewards = self._correction, self.config.learns_from_rewards
        is_read = {
            Batch.advantages: of_rewards,
            Batch.old_log_probs: (self.config.has_ratio or correction.is_on) and not correction.bypass_mode,
            Batch.ref_log_prob: of_rewards and self._loss_config.use_kl_loss,
            Batch.rollout_log_probs: correction.is_on,
            Batch.rollout_is_weights: self._is_weighted and correction.needs_whole_batch,
        }
        optional = (column for column, read in is_read.items() if read)
        of_teacher = Batch.teacher_columns(self._distillation.uses_top_k) if self._distillation else ()
        return Batch.episode_tokens, *optional, *(self._declared_columns if of_rewards else ()), *of_teacher

    def _loss(self, micro: MicroBatch) -> MicroLoss:
        actor, totals = self._loss_config, micro.totals()
        totals = replace(totals, response_length=actor.loss_scale_factor or totals.response_length)
        outputs, distances = self._against_teacher(micro) if self._distillation else (self._forward(micro.rows), None)
        policy = {"log_prob": outputs[Batch.log_probs], "response_mask": micro.rows.mask.long()}
        policy |= self._old_policy(micro, outputs[Batch.log_probs].detach())
        terms = [self._reward_term(micro, outputs, policy, totals)] if self.config.learns_from_rewards else []
        terms += [self._teacher_term(distances, policy, totals)] if distances else []
        result = replace(reduce(add, terms), columns=outputs)
        if isinstance(micro.rows.routing, ReplayRows):
            result.means["actor/router_overruled"] = micro.rows.routing.overruled_share()
        return result

    def _teacher_term(
        self, distances: distillation.TokenLosses, policy: dict[str, Tensor], totals: LossTotals
    ) -> MicroLoss:
        settings = self.config.distillation.distillation_loss
        mask, mode = policy["response_mask"], self._loss_config.loss_agg_mode
        loss, means = distillation.distillation_loss(distances.losses, policy, mode, settings, totals)
        means |= {f"distillation/{name}": masked_mean(each, mask).item() for name, each in distances.statistics.items()}
        trained = distances.losses.detach()[mask.bool()]
        extremes = torch.stack(trained.aminmax()).tolist() if len(trained) else []
        weight = settings.distillation_loss_coef if settings.use_task_rewards else 1
        return MicroLoss(weight * loss, {"distillation/loss": loss.item()}, means, {}, {"distillation/loss": extremes})

    def _reward_term(
        self, micro: MicroBatch, outputs: dict[str, Tensor], policy: dict[str, Tensor], totals: LossTotals
    ) -> MicroLoss:
        actor, log_probs, mask = self._loss_config, policy["log_prob"], policy["response_mask"]
        tensors = policy | {name: micro.padded(name) for name in (Batch.advantages, *self._declared_columns)}
        mode = actor.loss_agg_mode
        loss, means = policy_loss_share(self._policy_loss, tensors, mode, actor, totals)
        shares = {"actor/pg_loss": loss.item()}
        if actor.entropy_coeff:
            loss = loss - actor.entropy_coeff * agg_loss(outputs[Batch.entropy], mask, mode, totals)
        if actor.use_kl_loss:
            kl = agg_loss(
                kl_penalty(log_probs, micro.padded(Batch.ref_log_prob), actor.kl_loss_type), mask, mode, totals
            )
            loss = loss + actor.kl_loss_coef * kl
            shares["actor/kl_loss"] = kl.item()
        return MicroLoss(loss, shares, dict(means))

    def _old_policy(self, micro: MicroBatch, current: Tensor) -> dict[str, Tensor]:
        """Return the log-probs that the loss measures its ratio against, and any weights of rollout correction."""
        settings = self._correction
        has_old = micro.data.has(Batch.old_log_probs) and not settings.bypass_mode
        old = micro.padded(Batch.old_log_probs) if has_old else current
        tensors = {"old_log_prob": old}
        if self._is_weighted and settings.needs_whole_batch:
            tensors["rollout_is_weights"] = micro.padded(Batch.rollout_is_weights)
        elif self._is_weighted:
            log_ratio, mean = old - micro.padded(Batch.rollout_log_probs), micro.data.meta_info.get("mean_weight")
            weights, kept = rollout_correction(log_ratio, micro.rows.mask, settings, mean=mean)
            tensors["rollout_is_weights"] = weights * kept
        if settings.bypass_mode and settings.loss_type == "ppo_clip":
            sampled_at = micro.padded(Batch.rollout_log_probs)
            tensors["old_log_prob"] = torch.where(sampled_at.isnan(), current, sampled_at)
        return tensors

    @register(execute_mode=Execute.RANK_ZERO)
    def policy(self) -> Any:
        """Return the model for an engine in this process to decode from, or None if it is sharded or offloaded."""
        return None if self.is_sharded or self._offload.config.param_offload else self.module.model

    @register(execute_mode=Execute.RANK_ZERO)
    def weight_buckets(self, max_bytes: float | None = None) -> Iterator[dict[str, Tensor]]:
        """Yield whole weights for the engine, by their transformers names and with any adapter merged in.

        All ranks must iterate together, so the controller sends them `ActorWeights`.
        """
        return self._buckets(engine_dtype(self.config, self.layout), max_bytes)

    def _buckets(self, dtype: torch.dtype, max_bytes: float | None = None) -> Iterator[dict[str, Tensor]]:
        max_bytes = max_bytes or self.config.actor_rollout_ref.rollout.update_weights_bucket_megabytes * 2**20
        return weight_buckets(self.module.model, self.device, dtype, max_bytes)

    @register(Dispatch.ONE_TO_ALL)
    def start_save(self, folder: Path, contents: list[str]) -> None:
        if "model" in contents:
            self._save_adapter(folder)
        super().start_save(folder, contents)

    def _describe(self, folder: Path, contents: list[str]) -> None:
        if "model" in contents and self.rank == 0:  # What `hpo export` needs besides the weights.
            with writing(folder):
                describe_model(self.module.model, self._model_config, folder / DESCRIPTION_FOLDER)

    @register(Dispatch.ONE_TO_ALL)
    def export(self, folder: Path) -> None:
        """Write the policy for transformers. With LoRA it is merged, and the adapter is in a folder beside it."""
        dtype = getattr(torch, export_dtype(self.config, self.layout))
        self._save_adapter(folder)
        if self.rank == 0:
            with writing(folder):
                weights = (item for bucket in self._buckets(dtype) for item in bucket.items())
                export_model(self._model_config, weights, folder, dtype)
        else:
            for _ in self._buckets(dtype):  # The other ranks only help to gather them.
                pass

    def _save_adapter(self, folder: Path) -> None:
        model = self.module.model
        weights = gather_all(lora.adapter_weights(model), self.device)
        if weights and self.rank == 0:
            with writing(folder):
                lora.save_adapter(model, weights, folder / lora.ADAPTER_FOLDER)


@dataclass(frozen=True)
class ActorWeights:
    """The actor's weights, in buckets. When this is sent to a worker, `actor` becomes that process's own actor."""

    actor: Any

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        return self.actor.weight_buckets()
