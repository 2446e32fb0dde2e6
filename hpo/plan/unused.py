"""The keys that were set and will have no effect, each with the reason, so that none is ignored silently."""

from collections.abc import Iterator
from dataclasses import replace

from hpo.config.agent_schema import PYTHON_TOOL
from hpo.config.correction import KEY as CORRECTION_KEY
from hpo.config.distillation_schema import LOSS_KEY, TEACHERS_KEY
from hpo.config.keys import is_under, value_at, walk
from hpo.config.schema import Config
from hpo.config.sft_schema import SFTConfig
from hpo.config.verl_aliases import why_unused
from hpo.config.worker_schema import POOL_KEYS
from hpo.families.model_config import ATTENTION_CHOICES
from hpo.plan.images import may_show_images
from hpo.plan.layout import Layout
from hpo.plan.passes import Passes
from hpo.plan.roles import role_spec, roles_of
from hpo.registry import ADVANTAGE_ESTIMATORS, AGENTS, POLICY_LOSSES, REWARD_MANAGERS
from hpo.traits import BUILT_IN_LOSSES

_ACTOR, _ROLLOUT, _REF = "actor_rollout_ref.actor", "actor_rollout_ref.rollout", "actor_rollout_ref.ref"
_SIZE_KEYS = ("micro_batch_size", "micro_batch_size_per_gpu", "max_token_len_per_gpu")
# The keys that only some estimators or losses read.
_ESTIMATOR_KEYS = ("gamma", "lam", "norm_adv_by_std_in_grpo")
_LOSS_KEYS = tuple(dict.fromkeys(name for traits in BUILT_IN_LOSSES.values() for name in traits.keys or ()))
_ONE_TEACHER = "a lone teacher scores every row"
_Rule = tuple[bool, str, list[str]]  # When it holds, for this reason, these keys and all under them do nothing.


def unused_keys(config: Config, layout: Layout, passes: Passes) -> dict[str, list[str]]:
    """Return the `key=value` settings that differ from the default and do nothing, by reason."""
    defaults = {name: value for name, value, _ in walk(type(config)())}
    rules = [
        *_job_rules(config),
        *_distillation_rules(config),
        *_absent_parts(config, passes),
        *_algorithm_rules(config),
        *_loss_rules(config, passes),
    ]
    rules += [*_run_rules(config, layout), *_worker_rules(config, layout), *_engine_rules(layout)]
    rules += [*_episode_rules(config), *_image_rules(config), *_plugin_rules(config)]
    batchings = (passes.actor.batching, passes.critic.batching, passes.old_log_prob, passes.reference)
    sizes_in_use = {batching.key for batching in (*batchings, passes.values, passes.reward_model)}
    sizes_in_use |= {batching.key for batching in passes.of_other_roles.values()}
    unused: dict[str, list[str]] = {}
    for name, value, info in walk(config):
        if value == defaults[name]:
            continue
        reasons = [reason for holds, reason, keys in rules if holds and any(is_under(name, key) for key in keys)]
        if info.is_hint:
            reasons.append(info.meaning)
        if name.endswith(_SIZE_KEYS) and not {name, f"{name}_per_gpu"} & sizes_in_use:
            reasons.append(f"that pass is batched by {'tokens' if 'micro_batch' in name else 'micro-batch size'}")
        if reasons:
            unused.setdefault(reasons[0], []).append(name if isinstance(value, dict) else f"{name}={value}")
    for name in config.unused_keys:
        unused.setdefault(why_unused(name) or "hpo has no such key", []).append(name)
    for model in ("actor_rollout_ref.model", "critic.model", "reward_model.model"):
        for name in value_at(config, model).override_config.keys() & ATTENTION_CHOICES:
            unused.setdefault("hpo picks the attention kernel", []).append(f"{model}.override_config.{name}")
    for engine, arguments in config.actor_rollout_ref.rollout.engine_kwargs.items():
        if arguments and layout.engine not in (engine, "torch"):
            unused.setdefault(f"the engine is {layout.engine}", []).append(f"{_ROLLOUT}.engine_kwargs.{engine}")
    teachers = config.distillation.teachers if config.distillation.enabled else {}
    for name, teacher in teachers.items():
        if sizes := [
            f"{TEACHERS_KEY}.{name}.{each}" for each in ("num_replicas", "inference") if getattr(teacher, each)
        ]:
            unused.setdefault("a teacher runs in workers, not in an engine", []).extend(sizes)
        if len(teachers) == 1 and teacher.key is not None:
            unused.setdefault(_ONE_TEACHER, []).append(f"{TEACHERS_KEY}.{name}.key")
    return unused


def _under(prefix: str, *names: str) -> list[str]:
    return [f"{prefix}.{name}" for name in names]


def _job_rules(config: Config) -> Iterator[_Rule]:
    if isinstance(config, SFTConfig):
        data, columns = config.data, ("prompt_key", "response_key", "prompt_dict_keys", "response_dict_keys")
        yield bool(data.use_messages), "the rows are read as chats", _under("data", *columns)
        has_columns = data.use_messages is False or (data.use_messages is None and data.names_columns)
        yield has_columns, "the rows are read as prompts and responses", ["data.messages_key"]
    if config.kind != "generate":
        return
    for_sampling = ["dry_run", "seed", "device", "launcher", "nnodes", "n_gpus_per_node", "placement_timeout"]
    for_sampling += ["resume_mode", "resume_from_path", "max_restarts"]
    keys = [f"trainer.{name}" for name, _, _ in walk(config.trainer) if name not in for_sampling]
    keys += [f"{_ACTOR}.{name}" for name, _, _ in walk(config.actor_rollout_ref.actor) if "dtype" not in name]
    keys += _under("data", "val_files", "val_batch_size", "val_max_samples", "gen_batch_size", "shuffle", "seed")
    keys.append("data.sampler")
    keys += _under(_ROLLOUT, "val_kwargs", "rollout_filter_ratio", "logprob_diff_warning")
    yield (
        True,
        "nothing is trained or validated",
        [*keys, _REF, "algorithm", "critic", "async_training", "distillation"],
    )


def _distillation_rules(config: Config) -> Iterator[_Rule]:
    settings, loss = config.distillation, config.distillation.distillation_loss
    yield not settings.enabled, "distillation.enabled is false", ["distillation"]
    yield len(settings.teachers) == 1, _ONE_TEACHER, ["distillation.teacher_key"]
    yield not settings.nnodes, "distillation.nnodes is 0", ["distillation.n_gpus_per_node"]
    yield not loss.uses_top_k, f"{loss.loss_mode} does not use it", _under(LOSS_KEY, "topk", "log_prob_min_clamp")
    clips = _under(LOSS_KEY, "clip_ratio", "clip_ratio_low", "clip_ratio_high")
    yield not loss.use_policy_gradient, "use_policy_gradient is false", clips
    of_rewards = _under(
        "algorithm", "adv_estimator", *_ESTIMATOR_KEYS, "bi_level_gae", "use_kl_in_reward", "kl_penalty"
    )
    of_rewards += _under("algorithm", "kl_ctrl", "gdpo_reward_keys", "gdpo_reward_weights", "use_pf_ppo", "pf_ppo")
    of_rewards += _under(
        _ACTOR, "policy_loss", *_LOSS_KEYS, "entropy_coeff", "use_kl_loss", "kl_loss_coef", "kl_loss_type"
    )
    of_rewards += [_REF, "critic", f"{LOSS_KEY}.distillation_loss_coef"]
    yield settings.enabled and not loss.use_task_rewards, "use_task_rewards is false", of_rewards


def _absent_parts(config: Config, passes: Passes) -> Iterator[_Rule]:
    yield (
        not config.needs_critic,
        "only gae has a critic, or an estimator of your own with critic.enable=true",
        ["critic"],
    )
    # A plug-in's role may take its settings from the reference's section.
    lent = {role.key for role in roles_of(config) if role.name != "reference"}
    yield not config.needs_reference and _REF not in lent, "without a KL term there is no reference", [_REF]
    placement_keys = _under(_REF, "fsdp_config", *POOL_KEYS)
    has_model = config.needs_reference_model or _REF in lent
    yield not has_model, "with LoRA the reference is the actor's model", placement_keys
    own_keys = ("model", "max_length", "use_dynamic_bsz", "forward_max_token_len_per_gpu", *_SIZE_KEYS[:2])
    role_keys = ("fsdp_config", "ulysses_sequence_parallel_size", "ring_attention_size", *POOL_KEYS)
    yield not config.reward_model.enable, "reward_model.enable is false", _under("reward_model", *own_keys, *role_keys)
    model_decides = config.reward_model.enable and config.reward_model.reward_manager in REWARD_MANAGERS.built_in
    yield model_decides and not config.data.val_files, "the reward model's scores win", ["custom_reward_function"]
    for name in ("actor_rollout_ref.model", "critic.model"):
        model, shape = value_at(config, name), _under(name, "lora_alpha", "target_modules", "exclude_modules")
        yield not model.uses_lora, "lora_rank is 0", shape
        yield model.lora_adapter_path is not None, "the saved adapter has its own", [f"{name}.lora_rank", *shape]
    log_prob_keys = [f"{_ROLLOUT}.log_prob_{name}" for name in (*_SIZE_KEYS, "use_dynamic_bsz")]
    yield not passes.needs_old_log_probs, "the old log-probs need no pass of their own", log_prob_keys
    validation_keys = _under("trainer", "test_freq", "log_val_generations", "validation_data_dir", "val_confidence")
    validation_keys += [f"{_ROLLOUT}.val_kwargs", *_under("data", "val_batch_size", "val_max_samples")]
    validation_keys.append("trainer.test_each_epoch")
    yield not config.data.val_files, "there are no data.val_files", validation_keys


def _algorithm_rules(config: Config) -> Iterator[_Rule]:
    algorithm, actor = config.algorithm, config.actor_rollout_ref.actor
    estimator = algorithm.adv_estimator
    if (read := algorithm.traits.keys) is not None:
        for name in _ESTIMATOR_KEYS:
            yield name not in read, f"{estimator} does not use it", [f"algorithm.{name}"]
    parts = _under("algorithm", "gdpo_reward_keys", "gdpo_reward_weights")
    yield not algorithm.traits.needs_reward_parts, f"{estimator} does not use it", parts
    yield not algorithm.use_pf_ppo, "use_pf_ppo is false", ["algorithm.pf_ppo"]
    yield algorithm.pf_ppo.reweight_method != "pow", "reweight_method is not pow", ["algorithm.pf_ppo.weight_pow"]
    has_levels = "bi_level_gae" in (read or ())
    yield not has_levels, "only gae has two levels", _under("algorithm", "bi_level_gae", "high_level_gamma")
    yield not algorithm.bi_level_gae, "bi_level_gae is false", ["algorithm.high_level_gamma"]
    ranking_keys = _under(_ROLLOUT, "rollout_filter_type", "rollout_filter_metric")
    yield config.actor_rollout_ref.rollout.rollout_filter_ratio is None, "rollout_filter_ratio is null", ranking_keys
    yield not actor.use_kl_loss, "use_kl_loss is false", _under(_ACTOR, "kl_loss_coef", "kl_loss_type")
    yield not algorithm.use_kl_in_reward, "use_kl_in_reward is false", _under("algorithm", "kl_penalty", "kl_ctrl")
    yield algorithm.kl_ctrl.type == "fixed", "kl_ctrl is fixed", _under("algorithm.kl_ctrl", "target_kl", "horizon")
    yield not config.reward_model.overlong_buffer.enable, "the buffer is off", ["reward_model.overlong_buffer"]
    filtering = algorithm.filter_groups
    filter_keys = _under("algorithm.filter_groups", "metric", "reward_range")
    cap_keys = [] if algorithm.group_filters else ["algorithm.filter_groups", "data.gen_batch_size"]
    yield not filtering.enable, "filter_groups is off", filter_keys + cap_keys
    yield filtering.max_num_gen_batches <= 0, "max_num_gen_batches sets no cap", ["data.gen_batch_size"]
    for name, optim in {f"{_ACTOR}.optim": actor.optim, "critic.optim": config.critic.optim}.items():
        yield optim.lr_scheduler_type != "cosine", "the rate is constant", _under(name, "min_lr_ratio", "num_cycles")
        has_steps = optim.lr_warmup_steps is not None and optim.lr_warmup_steps >= 0
        yield has_steps, "lr_warmup_steps is set", [f"{name}.lr_warmup_steps_ratio"]


def _loss_rules(config: Config, passes: Passes) -> Iterator[_Rule]:
    actor, correction = config.actor_rollout_ref.actor, config.algorithm.rollout_correction
    loss, read = actor.policy_loss.loss_mode, actor.policy_loss.traits.keys
    if read is None:
        return
    for name in _LOSS_KEYS:
        yield name not in read, f"the {loss} loss does not use it", [f"{_ACTOR}.{name}"]
    ratio_keys = _under(_ACTOR, *(name for name in _LOSS_KEYS if "clip_cov" not in name))
    yield correction.loss_type == "reinforce", "the reinforce loss has no ratio", ratio_keys
    is_on_policy = passes.actor.optimizer_steps == 1 and not correction.bypass_mode
    yield is_on_policy, "with one update a batch the ratio is always 1", ratio_keys
    yield None not in (actor.clip_ratio_low, actor.clip_ratio_high), "both sides are set", [f"{_ACTOR}.clip_ratio"]
    fixed, has_more_terms = actor.policy_loss.fixed_aggregation, actor.entropy_coeff or actor.use_kl_loss
    if fixed and not (has_more_terms or config.distillation.enabled):
        mode_keys = [
            "loss_scale_factor",
            *["loss_agg_mode"] * (actor.loss_agg_mode != fixed and not config.needs_critic),
        ]
        yield True, f"the {loss} loss is always {fixed}", _under(_ACTOR, *mode_keys)
    is_scaled = actor.loss_agg_mode == "seq-mean-token-sum-norm"
    yield not is_scaled, f"loss_agg_mode is {actor.loss_agg_mode}", [f"{_ACTOR}.loss_scale_factor"]


def _episode_rules(config: Config) -> Iterator[_Rule]:
    correction, is_sync = config.algorithm.rollout_correction, config.async_training.max_staleness == 0
    weight_keys = _under(CORRECTION_KEY, "rollout_is", "rollout_is_type", "rollout_is_threshold")
    why = "PPO's own ratio corrects in bypass mode" if correction.bypass_mode else "rollout_is is null"
    yield not correction.level, why, [*weight_keys, f"{CORRECTION_KEY}.rollout_is_batch_normalize"]
    yield not correction.rollout_rs, "rollout_rs is null", [f"{CORRECTION_KEY}.rollout_rs_threshold"]
    yield is_sync, "with max_staleness=0 nothing is in flight at a sync", ["async_training.partial_rollout"]
    rollout = config.actor_rollout_ref.rollout
    tool_keys = _under(f"{_ROLLOUT}.multi_turn", "tools", "tool_config_path", "function_tool_path")
    tool_keys += _under(f"{_ROLLOUT}.multi_turn", "max_parallel_calls", "max_tool_response_length")
    tool_keys.append(f"{_ROLLOUT}.multi_turn.tool_response_truncate_side")
    is_other = bool(rollout.agent.path) or rollout.agent_name != "tool_agent"
    is_other = is_other and not rollout.agent.agent_loop_config_path
    why = "they are for tool_agent, which only a row's agent_name can now choose"
    yield is_other, why, [f"{_ROLLOUT}.multi_turn.interaction_config_path"]
    # An agent of the user's may be an environment, which takes tools. If it is not, building it says so.
    yield is_other and not rollout.agent.path and rollout.agent_name in AGENTS.built_in, why, tool_keys
    is_plain = not rollout.agent.path and rollout.agent_name in ("single_turn_agent", "tool_agent")
    yield is_plain, "only an agent that a row's agent_name chooses could use it", [f"{_ROLLOUT}.agent.endpoint"]
    sandbox, runs_code = config.sandbox, PYTHON_TOOL in rollout.multi_turn.tools
    yield not (sandbox.url or sandbox.local), "neither sandbox.url nor sandbox.local is set", ["sandbox"]
    is_idle = bool(config.custom_reward_function.path) and not runs_code
    yield is_idle, f"it is for the default scorers and for {PYTHON_TOOL}", ["sandbox"]


def _plugin_rules(config: Config) -> Iterator[_Rule]:
    estimator, loss = config.algorithm.adv_estimator, config.actor_rollout_ref.actor.policy_loss.loss_mode
    yield ADVANTAGE_ESTIMATORS.is_own(estimator), f"{estimator} does not use it", ["algorithm.adv_kwargs"]
    yield POLICY_LOSSES.is_own(loss), f"the {loss} loss does not use it", [f"{_ACTOR}.policy_loss.kwargs"]
    has_class = config.data.custom_cls.path or config.data.sampler.class_path
    yield not has_class, "there is no data.custom_cls or data.sampler", ["data.custom_kwargs"]
    yield not config.reward_model.manager_file, "manager_source is register", ["reward_model.manager_path"]


def _image_rules(config: Config) -> Iterator[_Rule]:
    keys = _under("data", "mm_processor_kwargs", "image_patch_size", "max_image_pixels", "fetch_image_urls")
    model = config.actor_rollout_ref.model
    yield not may_show_images(model), "the model gets no images", [*keys, f"{_ROLLOUT}.limit_images"]
    has_tower = may_show_images(replace(model, vision=None))
    yield not has_tower, "the model has no vision tower that hpo trains", [f"{_ACTOR}.freeze_vision_tower"]


def _worker_rules(config: Config, layout: Layout) -> Iterator[_Rule]:
    ray_keys = ["ray_kwargs", "trainer.placement_timeout", *["trainer.max_restarts"] * (layout.engine == "torch")]
    yield layout.launcher == "inline", "one worker runs without Ray", ray_keys
    exchanges = layout.engine_is_apart or any(pool.workers > 1 for pool in layout.pools)
    yield not exchanges, "no workers exchange tensors", ["actor_rollout_ref.nccl_timeout"]
    for role, placement in layout.roles.items():
        name, is_sharded = role_spec(role).key, placement.pool.workers > 1
        own, fsdp = value_at(config, name), f"{name}.fsdp_config"
        yield not own.get("enable_resource_pool"), "enable_resource_pool is false", _under(name, *POOL_KEYS)
        between_phases = _under(fsdp, "param_offload", "optimizer_offload")
        yield layout.device == "cpu", "there is no GPU", [*between_phases, f"{fsdp}.offload_policy"]
        shard_keys = _under(fsdp, "fsdp_size", "offload_policy", "forward_prefetch", "reshard_after_forward")
        yield not is_sharded, "one worker holds the whole model", [*shard_keys, f"{fsdp}.reduce_dtype"]
        yield is_sharded and own.fsdp_config.offload_policy, "offload_policy keeps them on the host", between_phases
        training_keys = _under(fsdp, "optimizer_offload", "reshard_after_forward", "reduce_dtype")
        yield not role_spec(role).is_trained, f"the {role} is not trained", training_keys


def _engine_rules(layout: Layout) -> Iterator[_Rule]:
    theirs = ("enable_chunked_prefill", "enforce_eager", "disable_log_stats", "load_format")
    theirs_keys = _under(_ROLLOUT, "tensor_model_parallel_size", "engine_kwargs", "limit_images", *theirs)
    yield layout.engine == "torch", "it is for vLLM and SGLang", theirs_keys
    yield layout.device == "cpu", "there is no GPU", [f"{_ROLLOUT}.enforce_eager"]
    yield not layout.engine_is_apart, "enable_resource_pool is false", _under(_ROLLOUT, *POOL_KEYS)
    yield layout.engine_is_apart, "the engine has its devices to itself", [f"{_ROLLOUT}.free_cache_engine"]


def _run_rules(config: Config, layout: Layout) -> Iterator[_Rule]:
    data, trainer, rollout = config.data, config.trainer, config.actor_rollout_ref.rollout
    validation, cuts = rollout.val_kwargs, _under(f"{_ROLLOUT}.val_kwargs", "top_p", "top_k")
    yield not validation.do_sample, "val_kwargs.do_sample is false", [f"{_ROLLOUT}.val_kwargs.temperature", *cuts]
    yield validation.temperature == 0, "val_kwargs.temperature is 0", [f"{_ROLLOUT}.val_kwargs.do_sample", *cuts]
    stops = config.reward_model.on_error == "stop"
    yield stops, "the first failure stops the run (reward_model.on_error)", ["reward_model.max_error_rate"]
    yield layout.device == "cpu", "there is no GPU", [f"{_ROLLOUT}.gpu_memory_utilization"]
    yield (
        rollout.kv_cache_gib is not None and layout.engine == "torch",
        "kv_cache_gib is set",
        [f"{_ROLLOUT}.gpu_memory_utilization"],
    )
    yield data.filter_overlong_prompts, "overlong prompts are left out", ["data.truncation"]
    yield not data.apply_chat_template, "apply_chat_template is false", ["data.apply_chat_template_kwargs"]
    yield not (data.shuffle or data.sampler.class_path), "data.shuffle is false", ["data.seed"]
    yield trainer.resume_mode != "resume_path", f"resume_mode is {trainer.resume_mode}", ["trainer.resume_from_path"]
    saving_keys = [*_under("trainer", "max_actor_ckpt_to_keep", "keep_hf_checkpoints"), f"{_ACTOR}.checkpoint"]
    saves = trainer.save_freq > 0 or config.kind == "sft"
    yield not saves, "save_freq is off", saving_keys
    saves_hf_model = saves and "hf_model" in config.actor_rollout_ref.actor.checkpoint.save_contents
    yield not (trainer.export_final or saves_hf_model), "nothing is exported", ["trainer.export_dtype"]
    profile_keys = _under("trainer", "profile_dir", "profile_ranks", "profile_all_ranks", "profile_contents")
    yield not trainer.profile_steps, "there are no trainer.profile_steps", profile_keys
    yield trainer.profile_all_ranks, "profile_all_ranks is true", ["trainer.profile_ranks"]
    yield layout.launcher == "inline", "there is one process", ["trainer.profile_ranks"]
    yield "tensorboard" not in trainer.logger, "tensorboard is not in trainer.logger", ["trainer.tensorboard_dir"]
