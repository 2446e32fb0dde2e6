"""What vLLM and SGLang are started with. Nothing here imports them."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from hpo.config.engines import reports_truncated_log_probs
from hpo.config.worker_schema import ModelSource, RolloutConfig
from hpo.errors import ConfigError
from hpo.models.exporting import describe_model
from hpo.seeding import derive_seed
from hpo.workers.rollout.engine import EngineSetup, engine_dtype
from hpo.workers.rollout.torch_engine.kv_cache import KVShape, cache_budget

SHARED_MEMORY_BACKEND = "hpo_shared_memory"
VLLM_HOOKS, SGLANG_HOOKS = (f"hpo.workers.rollout.external.{name}_hooks" for name in ("vllm", "sglang"))
_SGLANG_MARGIN = 8  # It keeps the last few places of its context free.
# A replica is on one machine, so nothing of it need be reachable from another.
_LOCAL_AND_SILENT = {
    **dict.fromkeys(("VLLM_HOST_IP", "VLLM_LOOPBACK_IP", "SGLANG_HOST_IP", "HOST_IP"), "127.0.0.1"),
    **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo"),
    **dict.fromkeys(("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK"), "1"),
}
# These describe the trainer's ranks, or an allocator that the engines' sleep cannot work with.
_NOT_INHERITED = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "CUDA_VISIBLE_DEVICES")
_ALLOCATOR_SETTINGS = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


@dataclass(frozen=True)
class Launch:
    engine: str
    arguments: dict[str, Any]
    environment: dict[str, str]
    folder: Path  # For temporary files. It goes when the engine does.


def prepare_launch(setup: EngineSetup, skeleton: Any, gpus: list[str], folder: Path) -> Launch:
    roles, name = setup.config.actor_rollout_ref, setup.layout.engine
    load_format = _load_format(roles.rollout.load_format, setup.weights_follow)
    _write_model(skeleton, roles.model, folder / "model", with_weights=load_format != "dummy")
    common = {
        "dtype": str(engine_dtype(setup.config, setup.layout)).removeprefix("torch."),
        "load_format": load_format,
        "skip_tokenizer_init": True,
        "trust_remote_code": roles.model.trust_remote_code,
    }
    arguments, variables = {"vllm": _for_vllm, "sglang": _for_sglang}[name](setup, skeleton, folder)
    own = {key: value for key, value in (roles.rollout.engine_kwargs.get(name) or {}).items() if value is not None}
    inherited = {
        key: value
        for key, value in os.environ.items()
        if key not in _NOT_INHERITED and not (key in _ALLOCATOR_SETTINGS and "expandable_segments" in value)
    }
    environment = variables | inherited | _LOCAL_AND_SILENT
    if gpus:
        environment |= {"CUDA_VISIBLE_DEVICES": _visible_devices(gpus), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    return Launch(name, common | arguments | own, environment, folder)


def _load_format(name: str, weights_follow: bool) -> str:
    if name.startswith("dummy"):  # verl has older names for both kinds.
        return "dummy" if weights_follow else "auto"
    return "auto" if name in ("hf", "dtensor") else name


def _write_model(skeleton: Any, source: ModelSource, folder: Path, with_weights: bool) -> None:
    """The trainer's own config, so that `override_config` means the same on both sides."""
    describe_model(skeleton, source, folder)
    # An engine would add these end tokens to every request's, and take its sampling defaults from here.
    (folder / "generation_config.json").write_text("{}")
    config = json.loads((folder / "config.json").read_text())
    config |= {"eos_token_id": None, "architectures": [type(skeleton).__name__]}
    (folder / "config.json").write_text(json.dumps(config))
    if with_weights:
        from huggingface_hub import snapshot_download

        stored = Path(str(source.path)).expanduser()
        stored = (
            stored if stored.is_dir() else Path(snapshot_download(str(source.path), allow_patterns="*.safetensors*"))
        )
        if not (files := list(stored.glob("*.safetensors*"))):
            raise ConfigError(
                f"{source.path} has no safetensors files. Set actor_rollout_ref.rollout.load_format=dummy."
            )
        for file in files:
            (folder / file.name).symlink_to(file.resolve())


def _visible_devices(gpus: list[str]) -> str:
    """By index, since the engines read the variable as numbers. NVML's order is that of the PCI bus."""
    known = [uuid.removeprefix("GPU-") for uuid in torch.cuda._raw_device_uuid_nvml() or ()]
    return ",".join(str(known.index(uuid)) if uuid in known else f"GPU-{uuid}" for uuid in gpus)


def _context_length(setup: EngineSetup) -> int:
    data, limit = setup.config.data, setup.config.actor_rollout_ref.rollout.max_model_len
    return limit or data.max_prompt_length + data.max_response_length


def _sleeps(setup: EngineSetup) -> bool:
    wanted = setup.config.actor_rollout_ref.rollout.free_cache_engine
    return wanted and setup.layout.device == "cuda" and not setup.layout.engine_is_apart


def _fixed_budget(rollout: RolloutConfig, on_cpu: bool) -> int | None:
    """Bytes of KV cache a rank, unless the engine sizes it from its share of the GPU."""
    return cache_budget(rollout, None) if on_cpu or rollout.kv_cache_gib else None


def _for_vllm(setup: EngineSetup, skeleton: Any, folder: Path) -> tuple[dict[str, Any], dict[str, str]]:
    rollout, on_cpu = setup.config.actor_rollout_ref.rollout, setup.layout.device == "cpu"
    ranks, context = rollout.tensor_model_parallel_size, _context_length(setup)
    # Its raw log-probs are before the temperature, and its processed ones after top-k and top-p as well.
    raw_are_exact = rollout.truncates and not reports_truncated_log_probs("vllm", rollout)
    arguments = {
        "model": str(folder / "model"),
        "seed": derive_seed(setup.config.trainer.seed, "engine", setup.replica) % 2**31,
        "tensor_parallel_size": ranks,
        "distributed_executor_backend": "mp" if ranks > 1 or on_cpu else "uni",
        "gpu_memory_utilization": rollout.gpu_memory_utilization,
        "kv_cache_memory_bytes": _fixed_budget(rollout, on_cpu),
        "max_model_len": context,
        "max_num_seqs": rollout.max_num_seqs,
        "max_num_batched_tokens": max(
            rollout.max_num_batched_tokens, rollout.max_num_seqs, 0 if rollout.enable_chunked_prefill else context
        ),
        "enable_chunked_prefill": rollout.enable_chunked_prefill,
        "enable_prefix_caching": rollout.enable_prefix_caching,
        "enforce_eager": rollout.enforce_eager or on_cpu,
        "disable_log_stats": rollout.disable_log_stats,
        "enable_sleep_mode": _sleeps(setup),
        "generation_config": "vllm",
        "logprobs_mode": "raw_logprobs" if raw_are_exact else "processed_logprobs",
        "worker_extension_cls": f"{VLLM_HOOKS}.WorkerExtension",
        "weight_transfer_config": {"backend": SHARED_MEMORY_BACKEND if on_cpu else "ipc"},
    }
    variables = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    if on_cpu:
        return arguments, variables | {"VLLM_TARGET_DEVICE": "cpu", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    # CUDA handles are pickled. They travel only between this replica's processes.
    return arguments, variables | {"VLLM_ALLOW_INSECURE_SERIALIZATION": "1"}


def _for_sglang(setup: EngineSetup, skeleton: Any, folder: Path) -> tuple[dict[str, Any], dict[str, str]]:
    rollout, on_cpu = setup.config.actor_rollout_ref.rollout, setup.layout.device == "cpu"
    ranks, context, shape = rollout.tensor_model_parallel_size, _context_length(setup), KVShape.of(skeleton)
    budget = _fixed_budget(rollout, on_cpu)
    arguments = {
        "model_path": str(folder / "model"),
        "device": setup.layout.device,
        "random_seed": derive_seed(setup.config.trainer.seed, "engine", setup.replica) % 2**31,
        "tp_size": ranks,
        "max_total_tokens": budget and budget * min(ranks, shape.heads) // shape.bytes_per_token,
        "context_length": context + _SGLANG_MARGIN,
        "max_running_requests": rollout.max_num_seqs,
        "max_prefill_tokens": rollout.max_num_batched_tokens,
        "chunked_prefill_size": rollout.max_num_batched_tokens if rollout.enable_chunked_prefill else -1,
        "disable_radix_cache": not rollout.enable_prefix_caching,
        "disable_cuda_graph": rollout.enforce_eager or on_cpu,
        "log_level": "warning" if rollout.disable_log_stats else "info",
        "enable_memory_saver": _sleeps(setup),
        "grammar_backend": "none",
        "custom_weight_loader": [f"{SGLANG_HOOKS}.load_shared_file", f"{SGLANG_HOOKS}.run_on_model"],
    }
    # Its ranks would otherwise meet through a store that listens on every interface.
    variables = {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder / 'store'}"}
    if context <= getattr(skeleton.config, "max_position_embeddings", 0):  # Only the margin may be past the end.
        variables["SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"] = "1"
    if not on_cpu:
        arguments["mem_fraction_static"] = rollout.gpu_memory_utilization
        return arguments, variables
    arguments |= {"attention_backend": "torch_native", "disable_overlap_schedule": True}
    if ranks > 1:  # By default it wants a NUMA node for each rank.
        cores = sorted(os.sched_getaffinity(0))
        shares = (cores[rank % len(cores) :: ranks] for rank in range(ranks))
        variables["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join(",".join(map(str, share)) for share in shares)
    return arguments, variables | {"SGLANG_USE_CPU_ENGINE": "1"}
