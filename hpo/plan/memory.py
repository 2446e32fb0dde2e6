"""An estimate of the tensors on each device, in each phase of a step whose rows all have the full length."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from hpo.config.engines import EXTERNAL_ENGINE_NAMES
from hpo.config.schema import Config
from hpo.config.worker_schema import DTYPES
from hpo.families.model_config import local_model_config
from hpo.families.size import ModelSize
from hpo.plan.budgets import (
    CACHE_GROWTH,
    CPU_CACHE_GIB,
    ENGINE_CONTEXT_GIB,
    ENGINE_GRAPHS_GIB,
    GIB,
    MOST_PACKED_BYTES,
    PAGE_TOKENS,
)
from hpo.plan.layout import Layout, Pool
from hpo.plan.passes import Passes
from hpo.plan.precision import stored_dtype
from hpo.plan.role_memory import BYTES, BYTES_A_LOGIT, RoleMemory
from hpo.plan.roles import model_of, roles_with_models, teacher_roles

_ENGINE_PROCESS = "the engine's context and graphs"


@dataclass(frozen=True)
class Phase:
    name: str
    parts: dict[str, float]  # In bytes.
    engine_share: float = 0.0  # Of a GPU, which the engine takes besides the parts.
    share_holds: float = 0.0  # The bytes that must fit in that share.

    @property
    def total(self) -> float:
        return sum(self.parts.values())

    @property
    def least_device(self) -> float:
        """The memory of the smallest device on which the phase fits."""
        beside = self.total / (1 - self.engine_share) if self.engine_share < 1 else math.inf if self.total else 0
        return max(beside, self.share_holds / (self.engine_share or 1))


def describe_memory(config: Config, layout: Layout, passes: Passes) -> Iterator[str]:
    sizes = _model_sizes(config)
    for role in (role for role, size in sizes.items() if size is None):
        is_here = local_model_config(model_of(config, role)) is not None
        why = "its model takes the plain path" if is_here else "its config is not on this machine"
        yield f"No estimate for the {role}: {why}."
        if role == "actor":
            return
    for pool in layout.pools:
        if found := phases(config, layout, passes, pool):
            unit, most = "GPU" if layout.device == "cuda" else "worker", max(phase.least_device for phase in found)
            need = f"about {most / GIB:,.1f} GiB" if most < math.inf else "more than the engine leaves"
            yield f"Each {unit}{f' of {pool.name}' * (len(layout.pools) > 1)} needs {need}."
            yield from (f"  {_describe(phase)}" for phase in found)
    yield "These are tensors alone. Leave room for the process itself and for the allocator's slack."


def _describe(phase: Phase) -> str:
    parts = ", ".join(f"{name} {size / GIB:,.1f}" for name, size in phase.parts.items() if size >= GIB / 20)
    text = f"{phase.name}: {phase.total / GIB:,.1f} GiB{f' ({parts})' * bool(parts)}"
    share = f", beside the engine's {phase.engine_share:.0%} of the GPU" * bool(phase.engine_share)
    return f"{text}{share}{f', which must hold {phase.share_holds / GIB:,.1f} GiB' * bool(phase.share_holds)}."


def _model_sizes(config: Config) -> dict[str, ModelSize | None]:
    return {role.name: ModelSize.of(local_model_config(role.model(config)) or {}) for role in roles_with_models(config)}


def phases(config: Config, layout: Layout, passes: Passes, pool: Pool) -> list[Phase]:
    """Return the phases of one of the pool's workers. It needs the actor's size, and omits a role of unknown size."""
    sizes = {role: size for role, size in _model_sizes(config).items() if size}
    names = [role for role in sizes if layout.roles[role].pool == pool]
    has_engine = config.kind != "sft"
    if has_engine and not (config.trains or teacher_roles(config)):  # The engine reads the weights itself.
        names = [role for role in names if role != "actor"]
    roles = [RoleMemory(config, layout, role, sizes[role]) for role in names]
    idle, found, held = sum(role.idle for role in roles), [], Phase("", {})
    if has_engine and pool == layout.engine_pool:
        found.append(generation := _generation(config, layout, sizes["actor"], idle))
        # An engine that has read the weights itself cannot sleep, since nobody would send them again.
        sleeps = config.actor_rollout_ref.rollout.free_cache_engine and config.trains
        held = Phase("", {_ENGINE_PROCESS: engine_process_bytes(config, layout)}) if sleeps else generation
    engine = sum(held.parts.get(part, 0) for part in ("the engine's weights", "KV cache", _ENGINE_PROCESS))
    for role in roles:
        name, parts = role.peak(passes)
        found.append(Phase(name, parts | {"other roles": idle - role.idle, "the engine": engine}, held.engine_share))
    return found


def engine_process_bytes(config: Config, layout: Layout) -> float:
    """Return the allowance for an engine's CUDA context and graphs, which it keeps while it sleeps."""
    if layout.device != "cuda" or layout.engine not in EXTERNAL_ENGINE_NAMES:
        return 0
    return (ENGINE_CONTEXT_GIB + ENGINE_GRAPHS_GIB * (not config.actor_rollout_ref.rollout.enforce_eager)) * GIB


def _generation(config: Config, layout: Layout, size: ModelSize, idle: float) -> Phase:
    rollout, actor = config.actor_rollout_ref.rollout, config.actor_rollout_ref.actor.fsdp_config
    width = BYTES[DTYPES.get(rollout.dtype) or layout.compute_dtype(actor)]
    on_gpu, ranks = layout.device == "cuda", layout.workers_per_replica
    weights, a_token = size.parameters() * width / ranks, size.cached_by_a_token * width / ranks
    a_state = size.state_bytes(width) / ranks
    a_row = config.longest_row * a_token + a_state
    budget = (rollout.kv_cache_gib or (math.inf if on_gpu else CPU_CACHE_GIB)) * GIB
    parts, share = {"waiting roles": idle}, rollout.gpu_memory_utilization
    if layout.engine != "torch":
        if budget == math.inf:
            return Phase("Generation", parts, share, share_holds=weights + a_row)
        own = {"the engine's weights": weights, "KV cache": budget}
        return Phase("Generation", parts | own | {_ENGINE_PROCESS: engine_process_bytes(config, layout)})

    is_whole_here = layout.roles["actor"].pool.workers == 1 and not layout.engine_is_apart
    is_at_hand = is_whole_here and not (on_gpu and actor.param_offload) and config.trains
    prompt, replicas = config.data.max_prompt_length, layout.engine_pool.workers
    samples = min(math.ceil(config.data.train_batch_size / replicas) * rollout.n, rollout.max_num_seqs)
    groups = math.ceil(samples / rollout.n)
    prompts = groups * prompt
    prefill = min(prompts, max(rollout.max_num_batched_tokens, prompt)) * sum(size.kept_by_a_layer()) * width
    stored = BYTES[stored_dtype(config, layout, "actor")]
    parts["the engine's weights"] = 0 if is_at_hand and width == stored else weights
    parts["packed weights"] = weights * (not on_gpu and weights <= MOST_PACKED_BYTES)
    parts["activations"] = max(prefill, samples * size.vocabulary * BYTES_A_LOGIT)
    pages = groups * math.ceil(prompt / PAGE_TOKENS) + samples * math.ceil((config.longest_row - prompt) / PAGE_TOKENS)
    cache = min(CACHE_GROWTH * pages * PAGE_TOKENS * a_token + (groups + samples) * a_state, budget)
    whole_cache = Phase("Generation", parts | {"KV cache": cache})
    if budget < math.inf:
        return whole_cache
    # Its cache grows as needed, up to its share.
    within_share = Phase("Generation", parts, share, share_holds=a_row)
    return min(whole_cache, within_share, key=lambda phase: phase.least_device)
