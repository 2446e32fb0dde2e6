"""The tensors that one role has on a device: between its phases, and at the peak of a pass over full-length rows."""

import json
import math
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from hpo.config.schema import Config
from hpo.config.worker_schema import FSDPConfig, ModelConfig
from hpo.families.size import ModelSize
from hpo.plan.budgets import head_chunk
from hpo.plan.images import shows_images
from hpo.plan.layout import Layout
from hpo.plan.passes import Batching, Passes
from hpo.plan.precision import stored_dtype, trains_all_weights
from hpo.plan.roles import role_spec

BYTES = {"float32": 4, "bfloat16": 2}
BYTES_A_LOGIT = 12  # Three float32 copies are alive at once.


class _MicroBatch(NamedTuple):
    """The bytes that a micro-batch takes on one worker."""

    stream: float  # The residual stream between two layers.
    layer: float  # What one layer keeps for the backward pass.
    logits: float  # One chunk of logits.
    unfused: float  # What a recurrence in plain torch keeps besides. Its backward pass frees that as it goes.
    tower_stream: float = 0  # The same for the vision tower, if the prompts are all images.
    tower_layer: float = 0


class RoleMemory:
    """The memory that a role takes on one of its workers, in bytes."""

    def __init__(self, config: Config, layout: Layout, name: str, size: ModelSize) -> None:
        self._config, self._device, self.name, self._size = config, layout.device, name, size
        self._placement, role = layout.roles[name], role_spec(name)
        self._fsdp: FSDPConfig = role.settings(config).fsdp_config
        self._trained, self._has_head = role.trained_model(config), role.has_lm_head
        self._stored = BYTES[stored_dtype(config, layout, name)]
        self._computed = BYTES[layout.compute_dtype(self._fsdp)]
        workers = self._placement.pool.workers
        self._is_sharded = workers > 1
        shards: float = self._fsdp.fsdp_size if 0 < self._fsdp.fsdp_size < workers else workers
        if self._is_sharded and self._fsdp.offload_policy and self._device == "cuda":
            shards = math.inf  # Every shard stays on the host.
        self._count = size.parameters(self._has_head)
        self._layer_counts = sorted(map(size.layer_parameters, range(size.layers)), reverse=True)
        self._trains_all = trains_all_weights(config, name)
        adapter = 4 * _adapter_parameters(self._trained, size) if self._trained else 0
        self._weights = (self._count * self._stored + adapter) / shards
        self._tower = size.tower if shows_images(role.model(config)) else None
        self._trains_tower = not config.actor_rollout_ref.actor.freeze_vision_tower
        frozen = 0 if self._trains_tower else size.tower_parameters * self._stored / shards
        self._gradients = self._weights - frozen if self._trains_all else adapter / shards

    @property
    def idle(self) -> float:
        """The bytes that stay on the device while other roles use it."""
        return self._unless(self._fsdp.param_offload, self._weights) + self._idle_optimiser

    @property
    def _idle_optimiser(self) -> float:
        return self._unless(self._fsdp.optimizer_offload, 2 * self._gradients)

    def _unless(self, offloaded: bool, size: float) -> float:
        return 0 if offloaded and self._device == "cuda" else size

    def peak(self, passes: Passes) -> tuple[str, dict[str, float]]:
        """Return the name of the role's largest pass, and that pass's bytes by kind."""
        forward = self._forward(passes.of(self.name))
        if not self._trained:
            return f"The {self.name}'s pass", forward
        updates = passes.actor if self.name == "actor" else passes.critic
        state = {"weights": self._weights, "gradients": self._gradients}
        prompts = math.ceil(self._config.trained_prompts / updates.mini_batches)
        candidates = [
            state | {"optimiser": self._idle_optimiser} | self._backward(updates.batching, prompts),
            state | {"optimiser": 2 * self._gradients},  # Offloaded state is fetched after the activations are gone.
            *[forward | {"optimiser": self._idle_optimiser}] * (self.name == "critic" or passes.needs_old_log_probs),
        ]
        return f"The {self.name}'s update", max(candidates, key=lambda parts: sum(parts.values()))

    def _forward(self, batching: Batching) -> dict[str, float]:
        micro, copies = self._fullest(batching, self._config.trained_prompts), self._copies(layers=2)
        activations = max(micro.layer + micro.unfused, micro.logits, micro.tower_layer)
        return {"weights": self._weights, "copies of weights": copies, "activations": activations}

    def _backward(self, batching: Batching, prompts: int) -> dict[str, float]:
        assert self._trained
        size, micro = self._size, self._fullest(batching, prompts)
        recomputes = self._trained.enable_gradient_checkpointing
        kept = size.layers * (micro.stream if recomputes else micro.layer + micro.unfused)
        keeps_layers = not self._fsdp.reshard_after_forward if self._is_sharded else not recomputes
        copies = self._copies(size.layers if keeps_layers else 2)
        if self._trains_all:  # Before they are added to the stored ones, or reduced to shards in float32.
            copies += 4 * size.embedding * (2 if self._has_head and (size.is_tied or self._is_sharded) else 1)
            copies += self._is_sharded * (4 + self._computed) * max(self._layer_counts)
        # The gradients that pass through a layer take about half as much as it keeps.
        working = max(1.5 * micro.layer + micro.unfused if recomputes else 0.5 * micro.layer, micro.logits)
        images = 0.0
        if self._tower and self._trains_tower:
            images = self._tower.layers * (micro.tower_stream if recomputes else micro.tower_layer)
            working = max(working, 1.5 * micro.tower_layer * recomputes)
            copies += self._is_sharded * self._trains_all * (4 + self._computed) * self._tower.parameters
        return {"copies of weights": copies, "activations": kept + working} | ({"images": images} if images else {})

    def _copies(self, layers: int) -> float:
        """Return the bytes of gathered or cast copies of the embeddings and of so many of the largest layers."""
        size = self._size
        if not self._is_sharded and self._computed == self._stored:
            return 0
        outer = self._count - sum(self._layer_counts) if self._is_sharded else size.embedding * self._has_head
        return (outer + sum(self._layer_counts[:layers])) * self._computed

    def _fullest(self, batching: Batching, prompts: int) -> _MicroBatch:
        size, n, split = self._size, self._config.actor_rollout_ref.rollout.n, batching.split
        prompt, row = self._config.longest_prompt, self._config.longest_row
        response, sharing = row - prompt, n if batching.share_prefix else 1
        budget = max(batching.max_tokens or (batching.max_rows or 1) * row, row)
        groups, rest = divmod(budget, prompt + sharing * response)
        rows = groups * sharing + max(rest - prompt, 0) // response
        rows = min(rows, math.ceil(prompts * n / self._placement.data_parallel_size))
        tokens = math.ceil(rows / sharing) * prompt + rows * response
        # A recurrent layer also keeps the state that each branch starts from.
        layer = tokens * sum(size.kept_by_a_layer()) * self._computed + rows * 4 * max(b.state for b in size.blocks)
        has_kernel = self._device == "cuda" and self._computed == 2 and find_spec("fla")
        unfused = 0 if has_kernel else tokens * 4 * size.kept_by_an_unfused_layer
        chunk = min(head_chunk(self._device, size.vocabulary), rows * response)
        logits = self._has_head * chunk * size.vocabulary * BYTES_A_LOGIT
        stream = tokens * size.hidden * self._computed
        micro = _MicroBatch(stream / split.size, layer / split.size, logits, unfused / split.size)
        if (tower := self._tower) is None:
            return micro
        a_number = math.ceil(rows / sharing) * prompt * tower.patches_a_token * self._computed / split.size
        # The norms' inputs and outputs, attention's before and after RoPE, its output, and the MLP's two.
        a_layer = 11 * tower.hidden + 2 * tower.intermediate
        return micro._replace(tower_stream=a_number * tower.hidden, tower_layer=a_number * a_layer)


def _adapter_parameters(model: ModelConfig, size: ModelSize) -> int:
    """Return the adapter's size. A saved one that is not on this machine counts as 0, since it is a small part."""
    if model.lora_adapter_path is None:
        return (
            size.adapter_parameters(model.lora_rank, model.target_modules, model.exclude_modules)
            if model.lora_rank
            else 0
        )
    try:
        saved = json.loads((Path(model.lora_adapter_path).expanduser() / "adapter_config.json").read_bytes())
        return size.adapter_parameters(saved["r"], saved["target_modules"], saved.get("exclude_modules"))
    except (OSError, KeyError, TypeError, ValueError):
        return 0
