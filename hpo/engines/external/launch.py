"""The arguments and environment that vLLM and SGLang start with. This module imports neither of them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hpo.config.engines import reports_truncated_log_probs
from hpo.config.worker_schema import RolloutConfig
from hpo.engines.engine import EngineSetup, engine_dtype
from hpo.engines.external.environment import engine_environment
from hpo.engines.external.gpu_share import SHARE_ARGUMENTS, Gpu, share_argument
from hpo.engines.external.images import ImageSetup, prepare_images
from hpo.engines.external.model_folder import copy_to_stable_path, needs_conversion, write_model
from hpo.engines.external.routed_experts import RoutingLayout, routing_layout
from hpo.engines.external.text_only import unused_towers
from hpo.engines.torch_engine.kv_cache import KVShape, cache_budget
from hpo.families.vision import Vision
from hpo.seeding import derive_seed

SHARED_MEMORY_BACKEND = "hpo_shared_memory"
VLLM_HOOKS, SGLANG_HOOKS = (f"hpo.engines.external.{name}_hooks" for name in ("vllm", "sglang"))
_SGLANG_MARGIN = 8  # SGLang keeps the last few positions of its context unused.


@dataclass(frozen=True)
class Launch:
    engine: str
    arguments: dict[str, Any]
    environment: dict[str, str]
    folder: Path  # A folder for temporary files, which is removed when the engine ends.
    routing: RoutingLayout | None = None  # It is set if the engine must report its experts.
    images: ImageSetup | None = None  # It is set if the run shows the model images.


def prepare_launch(setup: EngineSetup, skeleton: Any, gpus: Sequence[Gpu], folder: Path) -> Launch:
    roles, name = setup.config.actor_rollout_ref, setup.layout.engine
    load_format = _load_format(roles.rollout.load_format, setup.weights_follow)
    if setup.weights_follow and needs_conversion(roles.model):
        load_format = "dummy"  # Writing the converted weights to disk would be wasted.
    routing = routing_layout(setup, skeleton)
    write_model(skeleton, roles.model, folder / "model", with_weights=load_format != "dummy", engine=name)
    images = prepare_images(setup, folder / "model")
    common = {
        "dtype": str(engine_dtype(setup.config, setup.layout)).removeprefix("torch."),
        "load_format": load_format,
        "skip_tokenizer_init": not (images and name == "vllm"),  # Its processor of images needs the tokenizer.
        "trust_remote_code": roles.model.trust_remote_code,
    }
    if routing:
        common["enable_return_routed_experts"] = True
    arguments, variables = {"vllm": _for_vllm, "sglang": _for_sglang}[name](setup, skeleton, folder)
    if images:
        arguments |= _for_images(name, roles.rollout, images.vision, on_cpu=setup.layout.device == "cpu")
    own = {key: value for key, value in (roles.rollout.engine_kwargs.get(name) or {}).items() if value is not None}
    if gpus and SHARE_ARGUMENTS[name] not in own:
        arguments[SHARE_ARGUMENTS[name]] = share_argument(name, roles.rollout, gpus)
    return Launch(name, common | arguments | own, engine_environment(variables, gpus, folder), folder, routing, images)


def _for_images(engine: str, rollout: RolloutConfig, vision: Vision, on_cpu: bool) -> dict[str, Any]:
    limit = {"image": rollout.limit_images} if rollout.limit_images else {}
    if engine == "vllm":
        # To normalise pixels on the device, vLLM keeps constants that a weight update overwrites.
        return {"limit_mm_per_prompt": {"video": 0, **limit}, "mm_device_do_normalize": False}
    arguments: dict[str, Any] = {"enable_multimodal": True, "limit_mm_data_per_request": limit or None}
    if vision.attends_both_ways and not on_cpu:  # SGLang's other settings make a picture's tokens causal.
        arguments |= {"attention_backend": "triton", "disable_cuda_graph": True, "chunked_prefill_size": -1}
    return arguments


def _load_format(name: str, weights_follow: bool) -> str:
    if name.startswith("dummy"):  # Also accept verl's older names, such as dummy_dtensor here and hf below.
        return "dummy" if weights_follow else "auto"
    return "auto" if name in ("hf", "dtensor") else name


def _sleeps(setup: EngineSetup) -> bool:
    wanted = setup.config.actor_rollout_ref.rollout.free_cache_engine
    return wanted and setup.layout.device == "cuda" and not setup.layout.engine_is_apart


def _fixed_budget(rollout: RolloutConfig, on_cpu: bool) -> int | None:
    """Return the bytes of KV cache for each rank, or None if the engine sizes the cache from its share of the GPU."""
    return cache_budget(rollout, None) if on_cpu or rollout.kv_cache_gib else None


def _for_vllm(setup: EngineSetup, skeleton: Any, folder: Path) -> tuple[dict[str, Any], dict[str, str]]:
    rollout, on_cpu = setup.config.actor_rollout_ref.rollout, setup.layout.device == "cpu"
    ranks, context = rollout.tensor_model_parallel_size, setup.config.context_length
    # vLLM's raw log-probs ignore the temperature. Its processed ones apply the temperature, but also top-k and top-p.
    raw_are_exact = rollout.truncates and not reports_truncated_log_probs("vllm", rollout)
    arguments = {
        "model": str(copy_to_stable_path(folder / "model", setup.replica, setup.shows_images)),
        "language_model_only": bool(unused_towers(skeleton, setup.shows_images)),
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
    # This flag allows pickled CUDA handles, which travel only between this replica's processes.
    return arguments, variables | {"VLLM_ALLOW_INSECURE_SERIALIZATION": "1"}


def _for_sglang(setup: EngineSetup, skeleton: Any, folder: Path) -> tuple[dict[str, Any], dict[str, str]]:
    rollout, on_cpu = setup.config.actor_rollout_ref.rollout, setup.layout.device == "cpu"
    ranks, context, shape = rollout.tensor_model_parallel_size, setup.config.context_length, KVShape.of(skeleton)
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
        "custom_weight_loader": [
            f"{SGLANG_HOOKS}.{hook}" for hook in ("load_shared_file", "run_on_model", "forget_images")
        ],
    }
    # SGLang's ranks would otherwise rendezvous through a store that listens on every interface.
    variables = {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder / 'store'}"}
    positions = getattr(skeleton.config.get_text_config(), "max_position_embeddings", 0)
    if context <= positions:  # Allow only the margin to go past the model's last position.
        variables["SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"] = "1"
    if not on_cpu:
        # The roles may fill the GPUs unevenly. That is safe, because SGLang sizes its cache for the fullest GPU.
        return arguments, variables | {"SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK": "0"}
    arguments |= {"attention_backend": "torch_native", "disable_overlap_schedule": True}
    if ranks > 1:  # By default, SGLang wants a NUMA node for each rank.
        cores = sorted(os.sched_getaffinity(0))
        shares = (cores[rank % len(cores) :: ranks] for rank in range(ranks))
        variables["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join(",".join(map(str, share)) for share in shares)
    return arguments, variables | {"SGLANG_USE_CPU_ENGINE": "1"}
