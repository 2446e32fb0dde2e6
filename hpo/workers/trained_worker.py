"""What the actor and the critic share: an optimiser step over micro-batches, and the state that a resume needs."""

from abc import ABC, abstractmethod
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from hpo.config.worker_schema import ModelConfig, OptimizerConfig
from hpo.errors import CheckpointError
from hpo.models.flops import FlopCounter, peak_flop_rate
from hpo.models.loading import enable_gradient_checkpointing, recompute_norms
from hpo.protocol import DataProto
from hpo.single_controller.base.decorator import Dispatch, register
from hpo.workers.model_worker import MicroBatch, ModelWorker, TokenColumns

_MODEL_FILE, _OPTIMIZER_FILE = "model.safetensors", "optimizer.safetensors"


@dataclass(frozen=True)
class MicroLoss:
    loss: Tensor
    shares: dict[str, float]  # Metrics that add up over micro-batches, as the loss does.
    means: dict[str, float]  # Metrics that are means over tokens.
    columns: dict[str, Tensor] = field(default_factory=dict)


class TrainedWorker(ModelWorker, ABC):
    metric_prefix: str
    loss_metric: str

    def _prepare_training(self, model: ModelConfig, optim: OptimizerConfig, grad_clip: float) -> None:
        if model.enable_gradient_checkpointing:
            enable_gradient_checkpointing(self.module.model)
        else:
            recompute_norms(self.module.model)
        self.parameters = dict(self.module.named_parameters())  # A tied weight is in it once.
        betas = optim.betas[0], optim.betas[1]
        self.optimizer = torch.optim.AdamW(
            self.parameters.values(), lr=optim.lr, betas=betas, weight_decay=optim.weight_decay, fused=True
        )
        self._grad_clip = grad_clip
        self._flops = FlopCounter(self.module.model)

    @abstractmethod
    def _loss(self, micro: MicroBatch) -> MicroLoss:
        """This micro-batch's share of the mini-batch's loss."""

    @register(Dispatch.DP_COMPUTE)
    def update(self, data: DataProto) -> DataProto:
        """One optimiser step on a mini-batch, which may have no rows left to run."""
        result = self.accumulate_gradients(data)
        result.meta_info["metrics"] |= self._step(data.meta_info["lr"])
        return result

    def accumulate_gradients(self, data: DataProto) -> DataProto:
        columns, metrics = TokenColumns(data), defaultdict[str, float](float)
        metrics[self.loss_metric] = 0.0  # What it is when no row runs.
        trained_tokens = sum(int(mask.sum()) for mask in data.non_tensor_batch["response_mask"])
        tokens_before, flops = self.module.tokens_computed, 0.0
        for micro in self._micro_batches(data):
            result = self._loss(micro)
            result.loss.backward()
            weight = int(micro.rows.mask.sum()) / max(trained_tokens, 1)
            for name, value in result.shares.items():
                metrics[name] += value
            for name, value in result.means.items():
                metrics[name] += float(value) * weight
            columns.add(micro, result.columns)
            flops += self._flops.count(micro.rows)
        work = {"tokens": self.module.tokens_computed - tokens_before, "flops": flops}
        return DataProto(non_tensor_batch=columns.columns, meta_info={"metrics": dict(metrics), **work})

    def _step(self, lr: float) -> dict[str, float]:
        for parameter in self.parameters.values():
            # AdamW passes over a missing gradient, so skipping rows would otherwise stop momentum and weight decay.
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        norm = torch.nn.utils.clip_grad_norm_(self.parameters.values(), self._grad_clip)
        finite = bool(norm.isfinite())
        if finite:
            self.optimizer.param_groups[0]["lr"] = lr
            self.optimizer.step()
        self.optimizer.zero_grad()
        return {
            f"{self.metric_prefix}/grad_norm": norm.item(),
            f"{self.metric_prefix}/skipped_updates": float(not finite),
        }

    @register(Dispatch.ONE_TO_ALL)
    def peak_flop_rate(self) -> float:
        return peak_flop_rate(self.device, self.module.compute_dtype)

    @register(Dispatch.ONE_TO_ALL)
    def save_state(self, folder: Path, contents: list[str]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        files: dict[str, dict[str, Tensor]] = {}
        if "model" in contents:
            files[_MODEL_FILE] = dict(self._persistent())
        if "optimizer" in contents:
            files[_OPTIMIZER_FILE] = {
                f"{name}/{part}": tensor
                for name, parameter in self.parameters.items()
                for part, tensor in self.optimizer.state.get(parameter, {}).items()
            }
        for name, tensors in files.items():
            try:
                save_file({key: tensor.detach().contiguous() for key, tensor in tensors.items()}, folder / name)
            except SafetensorError as error:
                raise CheckpointError(f"Cannot write {folder / name}: {error}") from error

    @register(Dispatch.ONE_TO_ALL)
    def load_state(self, folder: Path, with_optimizer: bool) -> None:
        try:
            self._load_weights(folder / _MODEL_FILE)
            if with_optimizer:
                self._load_optimizer(folder / _OPTIMIZER_FILE)
        except (OSError, SafetensorError) as error:
            raise CheckpointError(f"Cannot read {folder}: {error}") from error

    def _persistent(self) -> dict[str, Tensor]:
        stored = self.module.state_dict().keys()
        return {**self.parameters, **{name: buffer for name, buffer in self.module.named_buffers() if name in stored}}

    @torch.no_grad()
    def _load_weights(self, path: Path) -> None:
        tensors = self._persistent()
        with safe_open(path, "pt") as file:
            stored = {(name, tuple(file.get_slice(name).get_shape())) for name in file.keys()}  # noqa: SIM118
            if differing := stored ^ {(name, tuple(tensor.shape)) for name, tensor in tensors.items()}:
                raise CheckpointError(
                    f"{path} is of another model than the configured one: {min(differing)[0]} differs."
                )
            for name, tensor in tensors.items():
                tensor.copy_(file.get_tensor(name))

    def _load_optimizer(self, path: Path) -> None:
        """The moments and step counts. The rates stay as they are configured now."""
        numbers = {name: number for number, name in enumerate(self.parameters)}
        state = defaultdict[int, dict[str, Tensor]](dict)
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118
                name, _, part = key.rpartition("/")
                # A copy, so that nothing stays mapped to a file that pruning will remove.
                state[numbers[name]][part] = file.get_tensor(key).to(self.device, copy=True)
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": dict(state)})
