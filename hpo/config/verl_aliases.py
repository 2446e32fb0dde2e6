"""verl's names that the schema does not have: other spellings of keys and values, and what hpo refuses."""

from typing import Any, NamedTuple

from hpo.config.keys import is_under

_ACTOR, _REF, _ROLLOUT, _MODEL = (f"actor_rollout_ref.{name}" for name in ("actor", "ref", "rollout", "model"))
_ROLES = (_ACTOR, _REF, "critic", "reward_model")
_TRAINED = (_ACTOR, "critic")
_MODELS = (_MODEL, "critic.model", "reward_model.model")
_ALSO_UNDER_FSDP = ("ulysses_sequence_parallel_size", "strategy", "use_torch_compile")
_ENTROPY_HINTS = ("entropy_checkpointing", "entropy_from_logits_with_chunking")

# The first match wins. An alias also covers every key under it, and its target may itself be an alias.
ALIASES = {
    "critic.model.fsdp_config": "critic.fsdp_config",
    "critic.fsdp": "critic.fsdp_config",
    "reward_model.model.fsdp_config": "reward_model.fsdp_config",
    **{f"{role}.fsdp_config.{name}": f"{role}.{name}" for role in _ROLES[:3] for name in _ALSO_UNDER_FSDP},
    **{f"{role}.fsdp_config.{name}": f"{role}.{name}" for role in (_ACTOR, _REF) for name in _ENTROPY_HINTS},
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
    **dict.fromkeys(("sandbox_fusion", "reward.sandbox_fusion", "reward_model.sandbox_fusion"), "sandbox"),
    "reward.custom_reward_function": "custom_reward_function",
    "reward.reward_manager.name": "reward_model.reward_manager",
    "reward_manager.name": "reward_model.reward_manager",
    "reward.reward_kwargs.overlong_buffer_cfg": "reward_model.overlong_buffer",
    "reward_model.reward_kwargs.overlong_buffer_cfg": "reward_model.overlong_buffer",
    "reward.reward_kwargs": "reward_model.reward_kwargs",
    "reward.num_workers": "reward_model.num_workers",
    "reward.reward_model.model_path": "reward_model.model.path",
    "reward.reward_model": "reward_model",
    "global_profiler.steps": "trainer.profile_steps",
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
    Refusal(NO_VIDEO, ("data.video_key", "data.audio_key")),
    Refusal(
        "register the manager, name its file in plugins=[...] and choose it by name",
        (
            *_each(("reward.reward_manager", "reward_manager"), "source", "module"),
            *_each(("reward_model",), "reward_loop_source", "reward_loop_module_path", "reward_loop_class_name"),
        ),
        (None, "register"),
    ),
    Refusal(
        "hpo has torch's profiler alone. Set trainer.profile_steps",
        ("global_profiler", *_each((*_ROLES, _ROLLOUT), "profiler")),
        (None, False, "torch"),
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
    Refusal("use lora_rank, lora_alpha and target_modules", _each(_MODELS[:2], "lora")),
    Refusal("write the rows to a file", _each(("data",), "custom_cls", "sampler", "datagen")),
    Refusal("validation takes its prompts in order", ("data.validation_shuffle",)),
    Refusal("mini-batches are whole groups, in the order of their prompts", _each(_TRAINED, "shuffle")),
    Refusal(
        "the optimiser is torch's AdamW",
        _each(_TRAINED, "optim.optimizer", "optim.optimizer_impl", "optim.override_optimizer_config"),
        (None, "AdamW", "torch.optim"),
    ),
    Refusal("set trainer.total_training_steps", _each(_TRAINED, "optim.total_training_steps"), (None, -1)),
    Refusal("the critic follows the actor's", ("critic.loss_agg_mode",), (None,)),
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
    Refusal("every step generates its own samples", (f"{_ROLLOUT}.skip_rollout",)),
    Refusal("to see the samples, set trainer.rollout_data_dir", (f"{_ROLLOUT}.trace",)),
)
_OTHER_TRACKERS = "hpo logs to the console, wandb and TensorBoard, and always to metrics.jsonl"
# Indexed by the last part of the dotted key.
REFUSED_VALUES = {
    "strategy": {"megatron": NO_MEGATRON},
    "logger": dict.fromkeys(("mlflow", "swanlab", "clearml", "trackio", "vemlp_wandb"), _OTHER_TRACKERS),
    "device": {"npu": "hpo runs on CUDA and on CPU"},
    "dtype": dict.fromkeys(("fp16", "float16"), "hpo does not scale the loss, which float16 needs. Use bf16"),
}


def canonical(name: str) -> str:
    for alias, real in ALIASES.items():
        if is_under(name, alias):
            return canonical(real + name.removeprefix(alias))
    return name


def canonical_value(name: str, value: Any) -> Any:
    return VALUE_ALIASES.get(name, {}).get(value, value) if isinstance(value, str) else value


def refusal(name: str) -> Refusal | None:
    return next((entry for entry in REFUSED if any(is_under(name, key) for key in entry.keys)), None)


def why_value_is_refused(name: str, value: str) -> str | None:
    return REFUSED_VALUES.get(name.rpartition(".")[2], {}).get(value)
