"""What is known of the engines without importing them."""

import importlib.util
import math

from hpo.config.gpus import AMPERE, Version
from hpo.config.worker_schema import RolloutConfig

TORCH_ENGINE_NAMES = ("auto", "hf", "torch")
EXTERNAL_ENGINE_NAMES = ("vllm", "sglang")
# The arguments that `engine_kwargs` may not change, each with the config key that sets it, if there is one.
RESERVED_ARGUMENTS: dict[str, str | None] = {
    **dict.fromkeys(("tensor_parallel_size", "tp_size"), "rollout.tensor_model_parallel_size"),
    **dict.fromkeys(("hf_overrides", "json_model_override_args"), "model.override_config"),
    **dict.fromkeys(("enable_sleep_mode", "enable_memory_saver"), "rollout.free_cache_engine"),
    **dict.fromkeys(("model", "model_path"), "model.path"),
    "enable_return_routed_experts": "actor.router_replay.mode",
    "dtype": "rollout.dtype",
    "load_format": "rollout.load_format",
    **dict.fromkeys(("pipeline_parallel_size", "pp_size", "data_parallel_size", "dp_size", "nnodes", "base_gpu_id")),
    **dict.fromkeys(("logprobs_mode", "skip_tokenizer_init", "incremental_streaming_output")),
    **dict.fromkeys(("worker_extension_cls", "weight_transfer_config", "custom_weight_loader")),
}


def is_installed(engine: str) -> bool:
    """Return whether the engine is installed. A bare folder (say, a clone in the working directory) does not count."""
    spec = importlib.util.find_spec(engine)
    return spec is not None and spec.origin is not None


def choose_engine(name: str, device: str, capability: Version | None = None) -> str:
    if name == "auto" and device == "cuda":
        candidates = ("vllm",) if capability is not None and capability < AMPERE else EXTERNAL_ENGINE_NAMES
        return next(filter(is_installed, candidates), "torch")
    return "torch" if name in TORCH_ENGINE_NAMES else name


def why_no_experts(engine: str, rollout: RolloutConfig, device: str) -> str | None:
    """Return why a built-in engine cannot report its experts, whatever the model is, or None."""
    if engine == "vllm" and not rollout.enable_prefix_caching:
        return "vLLM reports them only with actor_rollout_ref.rollout.enable_prefix_caching=true."
    if engine == "sglang" and not rollout.enable_chunked_prefill:  # The chunk's size is also that of its record.
        return "SGLang reports them only with actor_rollout_ref.rollout.enable_chunked_prefill=true."
    if engine == "sglang" and device == "cpu":  # It keeps them in memory that it pins through CUDA.
        return "SGLang reports them only on a GPU."
    return None


def reports_truncated_log_probs(engine: str, rollout: RolloutConfig) -> bool:
    """Return whether log-probs are taken after top-k and top-p. vLLM cannot apply the temperature without those."""
    return engine == "vllm" and rollout.truncates and rollout.temperature != 1


def log_prob_excess(engine: str, rollout: RolloutConfig) -> float:
    """Return how far the engine's log-prob may validly exceed the trainer's. Top-p keeps a mass of at least `top_p`."""
    if not reports_truncated_log_probs(engine, rollout):
        return 0.0
    return math.inf if rollout.top_k > 0 else -math.log(rollout.top_p)
