"""What the actor and the critic share: an optimiser step over micro-batches, and the state that a resume needs."""

import math
import time
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from hpo.checkpoint.background_save import BackgroundSave
from hpo.checkpoint.training_state import TrainingState
from hpo.config.schema import Config
from hpo.config.worker_schema import ActorConfig, CriticConfig, ModelConfig
from hpo.errors import CheckpointError, HpoError
from hpo.models.cpu_matmul import matmul
from hpo.models.image_encoder import towers_of
from hpo.models.loading import enable_gradient_checkpointing, recompute_norms
from hpo.models.lora import add_adapter
from hpo.models.optimizer import build_optimizer
from hpo.models.token_models import Rows
from hpo.parallel.flops import peak_flop_rate
from hpo.parallel.sharding import local, total_norm
from hpo.plan.layout import Layout
from hpo.protocol import DataProto
from hpo.runtime.cpu_tuning import keep_freed_memory
from hpo.runtime.out_of_memory import on_out_of_memory
from hpo.seeding import derive_seed
from hpo.single_controller.base.decorator import Dispatch, register
from hpo.workers.model_worker import OUT_OF_MEMORY_ADVICE, MicroBatch, ModelWorker, TokenColumns


@dataclass(frozen=True)
class MicroLoss:
    loss: Tensor
    shares: dict[str, float]  # Metrics that add up over micro-batches, as the loss does.
    means: dict[str, float]  # Metrics that are means over tokens.
    columns: dict[str, Tensor] = field(default_factory=dict)
    ranges: dict[str, list[float]] = field(default_factory=dict)  # Values of which the least and greatest are logged.

    def __add__(self, other: "MicroLoss") -> "MicroLoss":
        metrics = (self.shares | other.shares, self.means | other.means)
        return MicroLoss(self.loss + other.loss, *metrics, self.columns | other.columns, self.ranges | other.ranges)


class TrainedWorker(ModelWorker):
    role: str
    loss_metric: str

    def __init__(self, config: Config, layout: Layout, model: ModelConfig, own: ActorConfig | CriticConfig) -> None:
        self._model_config, self._grad_clip = model, own.grad_clip
        self._skipped_in_a_row = self._optimizer_steps = 0
        self._is_in_pass = False
        self._save: BackgroundSave | None = None
        super().__init__(config, layout, self.role, own.fsdp_config)
        if self.device.type == "cpu":
            keep_freed_memory()
        if model.enable_gradient_checkpointing:
            enable_gradient_checkpointing(self.module.model)
        elif not self.is_compiled:  # The compiler decides for itself what to recompute.
            recompute_norms(self.module.model)
        trained = {name: weight for name, weight in self.module.named_parameters() if weight.requires_grad}
        self.parameters, seed = list(trained.values()), derive_seed(config.trainer.seed, "rounding", self.role)
        self.optimizer = self._offload.optimizer = build_optimizer(trained, own.optim, seed)

    def _choose_trained_weights(self, model: Any) -> None:
        """Add the adapter, if the role has one, and freeze the vision tower if that is asked for."""
        frozen = towers_of(model) if self.config.actor_rollout_ref.actor.freeze_vision_tower else []
        if self._model_config.uses_lora:
            add_adapter(model, self._model_config, derive_seed(self.config.trainer.seed, "lora", self.role), frozen)
        for tower in frozen:
            tower.requires_grad_(False)

    @abstractmethod
    def _forward(self, rows: Rows) -> dict[str, Tensor]:
        """Return the model's outputs for each token, by column."""

    @abstractmethod
    def _loss(self, micro: MicroBatch) -> MicroLoss:
        """Return this micro-batch's share of the mini-batch's loss."""

    @register(Dispatch.DP_COMPUTE)
    def update(self, data: DataProto) -> DataProto:
        """Take one optimiser step on this rank's rows of a mini-batch, which may be none.

        In the result's `meta_info`, `shares` add up over the data-parallel ranks, `tokens` over all ranks, and `step`
        is the same on each.
        """
        self._fetch_weights()
        with self._running(data):
            result = self._accumulate_gradients(data)
        with on_out_of_memory(f"in the {self.role}'s optimiser step", OUT_OF_MEMORY_ADVICE):
            result.meta_info["step"] = self._release_saved_tensors() | self._step(data.meta_info["lr"])
        return result

    @contextmanager
    def _running(self, data: DataProto) -> Iterator[None]:
        self._is_in_pass = True
        with super()._running(data):
            yield
        self._is_in_pass = False

    @register(Dispatch.ONE_TO_ALL)
    def optimizer_steps(self) -> int | None:
        """Return how many have begun, or None if a pass has failed and left FSDP with some layers gathered."""
        return None if self._is_in_pass and self.is_sharded else self._optimizer_steps

    def _accumulate_gradients(self, data: DataProto) -> DataProto:
        columns, shares = TokenColumns(data, self.rank), defaultdict[str, float](float)
        shares[self.loss_metric] = 0.0  # The metric is reported even when no row runs.
        tokens_before, extremes = self.module.tokens_computed, []
        for number, micro in enumerate(self._micro_batches(data), 1):
            if isinstance(self.module, FSDPModule):  # With hybrid sharding, the copies meet once a mini-batch.
                self.module.set_requires_all_reduce(number == len(data.meta_info["micro_batches"]))
            if not micro.places:
                torch.stack(list(self._forward(micro.rows).values())).mul(0).sum().backward()
                continue
            result = self._loss(micro)
            (result.loss * self.world_size).backward()  # FSDP averages the ranks' gradients, and these are shares.
            weight = int(micro.rows.mask.sum()) / max(data.meta_info["running_tokens"], 1)
            for name, value in result.shares.items():
                shares[name] += value
            for name, value in result.means.items():
                shares[name] += float(value) * weight
            columns.add(micro, result.columns)
            extremes += [(name, value) for name, values in result.ranges.items() for value in values]
        work = {"shares": dict(shares), "tokens": self.module.tokens_computed - tokens_before, "extremes": extremes}
        return DataProto(non_tensor_batch=columns.columns, meta_info=work)

    @torch.no_grad()
    def _step(self, lr: float) -> dict[str, float]:
        gradients = []
        for parameter in self.parameters:
            # AdamW passes over a missing gradient, so skipping rows would otherwise stop momentum and weight decay.
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad)
        norm = total_norm(gradients, self.device)
        if finite := math.isfinite(norm):
            for gradient in gradients if norm > self._grad_clip else ():
                local(gradient).mul_(self._grad_clip / norm)
            self._offload.fetch_optimizer()  # Only now, when the activations are gone.
            self.optimizer.param_groups[0]["lr"] = lr
            self._optimizer_steps += 1
            self.optimizer.step()
        self.optimizer.zero_grad()
        self._skipped_in_a_row = 0 if finite else self._skipped_in_a_row + 1
        if self._skipped_in_a_row >= self.config.trainer.max_skipped_updates:
            raise HpoError(
                f"The {self.role}'s gradient was not finite in {self._skipped_in_a_row} updates in a row "
                "(trainer.max_skipped_updates). None of them was applied. Look for a huge reward or a fault in a loss "
                "of your own, or lower the learning rate."
            )
        return {f"{self.role}/grad_norm": norm, f"{self.role}/skipped_updates": float(not finite)}

    @register(Dispatch.ONE_TO_ALL)
    def peak_flop_rate(self) -> float:
        return peak_flop_rate(self.device, self.module.compute_dtype, matmul)

    @register(Dispatch.ONE_TO_ALL)
    def start_save(self, folder: Path, contents: list[str]) -> None:
        """Start to write this rank's part of a checkpoint. It holds the state as it is now, whatever follows."""
        write_rest = partial(self._describe, folder, contents)
        self._save = TrainingState(self.module, self.optimizer).save(folder, contents, write_rest)

    def _describe(self, folder: Path, contents: list[str]) -> None:
        """Write what else the role's folder holds. This runs in the background, so it must not read the weights."""

    def finish_save(self) -> Mapping[str, int] | CheckpointError:
        """Wait for this rank's files, and return their checksums. It may run beside the worker's other calls.

        A failure is returned and not raised, so that the controller waits for every rank before it cleans up.
        """
        assert self._save is not None
        try:
            return self._save.checksums()
        except CheckpointError as error:
            return error

    @register(Dispatch.ONE_TO_ALL, blocking=False)
    def abandon_save(self) -> None:
        if self._save:
            self._save.abandon()

    @register(Dispatch.ONE_TO_ALL)
    def save_state(self, folder: Path, contents: list[str]) -> None:
        self.start_save(folder, contents)
        if isinstance(outcome := self.finish_save(), CheckpointError):
            raise outcome

    def _release_saved_tensors(self) -> dict[str, float]:
        if not (self._save and self._save.reads_live_tensors):
            return {}
        start = time.perf_counter()
        self._save.release_tensors()
        return {f"timing_s/{self.role}_wait_for_save": time.perf_counter() - start}

    @register(Dispatch.ONE_TO_ALL)
    def load_state(self, folder: Path, with_optimizer: bool) -> None:
        self._fetch_weights()
        self._release_saved_tensors()
        TrainingState(self.module, self.optimizer).load(folder, with_optimizer)
        self._offload.park()
