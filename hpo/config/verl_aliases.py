"""verl's names that the schema does not have: other spellings, keys that do nothing here, and what hpo refuses."""

from typing import Any, NamedTuple

from hpo.config.keys import is_under

_ACTOR, _REF, _ROLLOUT, _MODEL = (f"actor_rollout_ref.{name}" for name in ("actor", "ref", "rollout", "model"))
_ROLES = (_ACTOR, _REF, "critic", "reward_model")
_TRAINED = (_ACTOR, "critic")
_MODELS = (_MODEL, "critic.model", "reward_model.model")
_ALSO_UNDER_FSDP = ("ulysses_sequence_parallel_size", "strategy", "use_torch_compile")
_FSDP = tuple(f"{role}.fsdp_config" for role in _ROLES)
_PROFILERS = ("global_profiler", *(f"{role}.profiler" for role in (*_ROLES, _ROLLOUT)))
ENTROPY_HINTS = ("entropy_checkpointing", "entropy_from_logits_with_chunking")
_MANAGER = ("reward.reward_manager", "reward_manager")
_MANAGER_KEYS = {"name": "reward_manager", "module.path": "manager_path", "source": "manager_source"}
_PRECISIONS = {"param_dtype": "dtype", "reduce_dtype": "reduce_dtype"}

# The first match wins. An alias also covers every key under it, and its target may itself be an alias.
ALIASES = {
    "critic.model.fsdp_config": "critic.fsdp_config",
    "critic.fsdp": "critic.fsdp_config",
    "reward_model.model.fsdp_config": "reward_model.fsdp_config",
    **{f"{role}.fsdp_config.{name}": f"{role}.{name}" for role in _ROLES[:3] for name in _ALSO_UNDER_FSDP},
    **{f"{role}.fsdp_config.{name}": f"{role}.{name}" for role in (_ACTOR, _REF) for name in ENTROPY_HINTS},
    **{f"{fsdp}.mixed_precision.{name}": f"{fsdp}.{own}" for fsdp in _FSDP for name, own in _PRECISIONS.items()},
    **{f"{role}.optim.clip_grad": f"{role}.grad_clip" for role in _TRAINED},
    **{f"{role}.optim.warmup_style": f"{role}.optim.lr_scheduler_type" for role in _TRAINED},
    **{f"{_ACTOR}.policy_loss.{name}": f"{_ACTOR}.{name}" for name in ("tau_pos", "tau_neg")},
    **{
        f"{role}.{backend}.router_replay": f"{role}.router_replay"
        for role in (_ACTOR, _REF)
        for backend in ("megatron", "veomni")
    },
    f"{_ACTOR}.checkpoint.contents": f"{_ACTOR}.checkpoint.save_contents",
    f"{_ROLLOUT}.prompt_length": "data.max_prompt_length",
    f"{_ROLLOUT}.response_length": "data.max_response_length",
    f"{_ROLLOUT}.agent.default_agent_loop": f"{_ROLLOUT}.agent.name",
    f"{_ROLLOUT}.multi_turn.max_turns": f"{_ROLLOUT}.multi_turn.max_assistant_turns",
    f"{_ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes": f"{_ROLLOUT}.update_weights_bucket_megabytes",
    "async_training.staleness_threshold": "async_training.max_staleness",
    "rollout.nnodes": f"{_ROLLOUT}.nnodes",
    "rollout.n_gpus_per_node": f"{_ROLLOUT}.n_gpus_per_node",
    "ray_init": "ray_kwargs.ray_init",
    "data.trust_remote_code": f"{_MODEL}.trust_remote_code",
    **{f"data.{name}": f"{_ROLLOUT}.multi_turn.{name}" for name in ("tool_config_path", "function_tool_path")},
    **dict.fromkeys(("sandbox_fusion", "reward.sandbox_fusion", "reward_model.sandbox_fusion"), "sandbox"),
    "reward.custom_reward_function": "custom_reward_function",
    **{f"{group}.{name}": f"reward_model.{own}" for group in _MANAGER for name, own in _MANAGER_KEYS.items()},
    "reward_model.reward_loop_class_name": "reward_model.reward_manager",
    "reward_model.reward_loop_module_path": "reward_model.manager_path",
    "reward_model.reward_loop_source": "reward_model.manager_source",
    "reward.reward_kwargs.overlong_buffer_cfg": "reward_model.overlong_buffer",
    "reward_model.reward_kwargs.overlong_buffer_cfg": "reward_model.overlong_buffer",
    "reward.reward_kwargs": "reward_model.reward_kwargs",
    "reward.num_workers": "reward_model.num_workers",
    "reward.reward_model.model_path": "reward_model.model.path",
    "reward.reward_model": "reward_model",
    "global_profiler.steps": "trainer.profile_steps",
    **dict.fromkeys(("global_profiler.save_path", f"{_ACTOR}.profiler.save_path"), "trainer.profile_dir"),
    f"{_ACTOR}.profiler.ranks": "trainer.profile_ranks",
    f"{_ACTOR}.profiler.all_ranks": "trainer.profile_all_ranks",
    f"{_ACTOR}.profiler.tool_config.torch.contents": "trainer.profile_contents",
    "trainer.max_critic_ckpt_to_keep": "trainer.max_actor_ckpt_to_keep",
    "trainer.ray_wait_register_center_timeout": "trainer.placement_timeout",
    "trainer.val_generations_to_log_to_wandb": "trainer.log_val_generations",
}
VALUE_ALIASES = {
    "algorithm.adv_estimator": {"grpo_vectorized": "grpo", "rloo_vectorized": "rloo"},
    f"{_ROLLOUT}.name": {"sglang_async": "sglang"},
    f"{_ROLLOUT}.multi_turn.format": {"qwen": "hermes"},
}


class Refusal(NamedTuple):
    reason: str
    keys: tuple[str, ...]  # The refused keys, including every key under them.
    harmless: tuple[Any, ...] = (None, False)  # Values that are accepted, because they ask for what hpo does anyway.


def _each(prefixes: tuple[str, ...], *names: str) -> tuple[str, ...]:
    return tuple(f"{prefix}.{name}" for prefix in prefixes for name in names)


NO_MEGATRON = "hpo has no Megatron backend, and trains with FSDP2"
NO_VIDEO = "hpo takes no video and no audio. Pass a video's frames as images, and a recording as its transcript"
_WHOLE_STATE = ["model", "optimizer", "extra"]
REFUSED = (
    Refusal(NO_MEGATRON, _each(_ROLES, "megatron")),
    Refusal(NO_MEGATRON, ("model_engine",), ("dp",)),
    Refusal(NO_VIDEO, ("data.video_key", "data.audio_key"), (None, False, "videos", "audios")),
    Refusal(
        "hpo has torch's profiler alone. Set the tool to torch, and for memory add it to trainer.profile_contents",
        _each(_PROFILERS, "tool"),
        (None, False, "torch"),
    ),
    Refusal("run that command yourself, after the job", _each(_PROFILERS, "finish_hook_cmd")),
    Refusal("its keys are param_dtype, reduce_dtype and buffer_dtype", _each(_FSDP, "mixed_precision"), (None,)),
    Refusal("quantise the exported model, since hpo trains none", _each((_ACTOR, *_FSDP, _ROLLOUT), "qat.enable")),
    Refusal(
        "hpo neither trains nor decodes with multi-token prediction. Leave it off",
        _each((*_MODELS, _ROLLOUT), "mtp.enable"),
    ),
    Refusal(
        "a run on CPU is deterministic already, and hpo cannot make one on GPU so. Leave it off",
        _each((*_FSDP, _ROLLOUT), "full_determinism"),
    ),
    Refusal(
        "a warm-up's first step has a rate of 0. Shorten lr_warmup_steps to start higher",
        _each(_TRAINED, "optim.zero_indexed_step"),
        (True,),
    ),
    Refusal("set async_training.max_staleness", ("trainer.v1.trainer_mode",), (None, "sync")),
    Refusal(
        "choose prompts with data.sampler, or groups with algorithm.group_filters",
        ("trainer.v1.sampler.custom_sampler",),
    ),
    Refusal("send the job SIGTERM before its time ends, and it saves", ("trainer.esi_redundant_time",)),
    Refusal("set rollout.n", (f"{_ROLLOUT}.multi_turn.num_repeat_rollouts",)),
    Refusal("register an engine, and name it in rollout.name", (f"{_ROLLOUT}.agent.custom_async_server",)),
    Refusal(
        "the engine's log-probs are always at the sampling temperature. Leave the key out",
        (f"{_ROLLOUT}.logprobs_mode",),
        (None, "processed_logprobs"),
    ),
    Refusal(
        "each replica both prefills and decodes. For more of them, set rollout.enable_resource_pool",
        (f"{_ROLLOUT}.disaggregation.enabled",),
    ),
    Refusal("name the module in plugins=[...]", _each(_MODELS, "external_lib")),
    Refusal(
        "a model's config, tokenizer and chat template are those in its path",
        (
            "data.tokenizer",
            "data.chat_template",
            *_each(_MODELS, "tokenizer_path", "hf_config_path", "custom_chat_template"),
        ),
    ),
    Refusal("set fsdp_config.model_dtype", _each(_MODELS, "torch_dtype")),
    Refusal("the reference is always the model that training starts from", (f"{_REF}.model",)),
    Refusal("the engine always gets the adapter merged in", (f"{_MODEL}.lora.merge",), (True, False)),
    Refusal("use lora_rank, lora_alpha and target_modules", _each(_MODELS[:2], "lora.rank")),
    Refusal("set lora_adapter_path", _each(_MODELS[:2], "lora.adapter_path")),
    Refusal("rows are read once, so make them beforehand or in data.custom_cls", ("data.datagen",)),
    Refusal("validation takes its prompts in order", ("data.validation_shuffle",)),
    Refusal("mini-batches are whole groups, in the order of their prompts", _each(_TRAINED, "shuffle")),
    Refusal(
        "the optimiser is torch's AdamW",
        _each(_TRAINED, "optim.optimizer", "optim.optimizer_impl", "optim.override_optimizer_config"),
        (None, "AdamW", "torch.optim"),
    ),
    Refusal("set trainer.total_training_steps", _each(_TRAINED, "optim.total_training_steps"), (None, -1)),
    Refusal("the critic follows the actor's", ("critic.loss_agg_mode", "critic.loss_scale_factor"), (None,)),
    Refusal("the critic follows the actor's", ("critic.checkpoint",), (None, False, _WHOLE_STATE)),
    Refusal("a resume loads the whole state", (f"{_ACTOR}.checkpoint.load_contents",), (None, _WHOLE_STATE)),
    Refusal(
        "set trainer.max_actor_ckpt_to_keep",
        _each(("trainer",), "remove_previous_ckpt_in_save", "del_local_ckpt_after_load"),
    ),
    Refusal("set algorithm.rollout_correction.rollout_is=token", (f"{_ACTOR}.tis_imp_ratio_cap",), (None, -1)),
    Refusal("training writes no such file. It is for `hpo generate`", ("data.output_path",)),
    Refusal("training always samples", (f"{_ROLLOUT}.do_sample",), (True,)),
    Refusal(
        "an engine's replica is split by tensor_model_parallel_size alone",
        _each((_ROLLOUT,), "data_parallel_size", "expert_parallel_size", "pipeline_model_parallel_size"),
        (1,),
    ),
    Refusal("the engine takes the actor's weights unquantised", (f"{_ROLLOUT}.quantization",)),
    Refusal(
        "every step generates its own samples. To keep them, set trainer.rollout_data_dir",
        (f"{_ROLLOUT}.skip_rollout", *_each(("skip.rollout", "skip.rollout_tq", "skip.async_rollout"), "enable")),
    ),
    Refusal("to see the samples, set trainer.rollout_data_dir", (f"{_ROLLOUT}.trace",)),
)
OPTIONAL_GROUPS = ("data.custom_cls", "data.sampler", *_each(_MANAGER, "module"))  # Each may be null as a whole.
# verl's keys that change nothing here, by the reason. A key covers those under it, but for any that is refused.
UNUSED = {
    "trainer.seed seeds everything": (*_each((*_FSDP, _ROLLOUT), "seed"), *_each(_TRAINED, "data_loader_seed")),
    "it repeats rollout.n": _each(_ROLES, "rollout_n"),
    "hpo computes logits a chunk at a time, and pads no row": (
        *_each((*_ROLES, *_FSDP), "entropy_from_logits_chunk_size", "pad_to_length", "pad_to_length_bucket"),
        *_each((_ACTOR,), "use_fused_kernels", "use_remove_padding"),
        *_each(("critic.fsdp_config",), *ENTROPY_HINTS),
    ),
    "a role that is not trained never has an optimiser": _each(_FSDP, "forward_only"),
    "under FSDP2, buffers keep their own type": _each(_FSDP, "mixed_precision.buffer_dtype"),
    "hpo shards with FSDP2 alone, as fsdp_size and the sequence parallel sizes say": _each(_FSDP, "turbo_config"),
    "they are for Megatron's LoRA": _each(_MODELS[:2], "lora"),
    "the feature that they tune is off": (
        *_each((_ACTOR, *_FSDP, _ROLLOUT), "qat"),
        *_each((*_MODELS, _ROLLOUT), "mtp"),
        *_each((_ROLLOUT,), "disaggregation", "quantization_config_file"),
        "skip",
    ),
    "each process writes one trace of the whole step, as trainer.profile_* say. vLLM and SGLang write none": _PROFILERS,
    "loading a checkpoint always checks every weight": _each(_TRAINED, "checkpoint.strict"),
    "hpo does not export the engine's own metrics": _each(
        (_ROLLOUT,), "prometheus", "moe_load_balance_metrics_interval"
    ),
    "the engine gets token ids, in order of arrival": _each((_ROLLOUT,), "skip_tokenizer_init", "scheduling_policy"),
    "a reward manager gets the prompt's ids and raw_prompt": ("data.return_raw_input_ids", "data.return_full_prompt"),
    "the manager's name is that of its class": _each(_MANAGER, "module.name"),
    "hpo has one trainer, which holds each batch itself": (
        *("transfer_queue", "trainer.use_v1", "trainer.v1"),
        "algorithm.filter_groups.max_inflight_gen_batches",
    ),
}
# A key on the left is another switch for the same feature. If it is true, it wins over the key on the right.
SWITCHES = {
    f"{_ACTOR}.fsdp_config.turbo_config.memory.recompute": f"{_MODEL}.enable_gradient_checkpointing",
    "critic.fsdp_config.turbo_config.memory.recompute": "critic.model.enable_gradient_checkpointing",
}
_OTHER_TRACKERS = "hpo logs to the console, wandb, TensorBoard, MLflow and SwanLab, and always to metrics.jsonl"
# Indexed by the last part of the dotted key.
REFUSED_VALUES = {
    "strategy": {"megatron": NO_MEGATRON},
    "logger": dict.fromkeys(("clearml", "trackio", "vemlp_wandb"), _OTHER_TRACKERS),
    "device": {"npu": "hpo runs on CUDA and on CPU"},
    **dict.fromkeys(
        ("dtype", "reduce_dtype"),
        dict.fromkeys(("fp16", "float16"), "hpo does not scale the loss, which float16 needs. Use bf16"),
    ),
}
_ENTRIES: dict[str, Refusal | str] = {
    **{key: reason for reason, keys in UNUSED.items() for key in keys},
    **{key: entry for entry in REFUSED for key in entry.keys},
}


def canonical(name: str) -> str:
    for alias, real in ALIASES.items():
        if is_under(name, alias):
            return canonical(real + name.removeprefix(alias))
    return name


def canonical_value(name: str, value: Any) -> Any:
    return VALUE_ALIASES.get(name, {}).get(value, value) if isinstance(value, str) else value


def refusal(name: str) -> Refusal | None:
    return found if isinstance(found := _nearest_entry(name), Refusal) else None


def why_unused(name: str) -> str | None:
    return found if isinstance(found := _nearest_entry(name), str) else None


def _nearest_entry(name: str) -> Refusal | str | None:
    """Return the refusal or the reason whose key is the longest one that covers the name."""
    while name and name not in _ENTRIES:
        name = name.rpartition(".")[0]
    return _ENTRIES.get(name)


def why_value_is_refused(name: str, value: str) -> str | None:
    return REFUSED_VALUES.get(name.rpartition(".")[2], {}).get(value)
