"""verl's keys, in old and new spellings. Each has its effect, or is listed as unused, or is refused with a reason."""

import re

import pytest
import yaml

from hpo.config import load_config, verl_aliases
from hpo.config.command_line import parse_command_line
from hpo.config.keys import is_under, value_at, walk
from hpo.config.schema import Config
from hpo.errors import ConfigError
from hpo.plan.layout import resolve_layout
from hpo.plan.passes import resolve_passes
from hpo.plan.preflight import obstacles
from hpo.plan.unused import unused_keys
from hpo.trainer.main_ppo import run_ppo
from tests.support.runs import ACTOR, MODEL, ROLLOUT, quick_config

REF, CORRECTION = "actor_rollout_ref.ref", "algorithm.rollout_correction"
ON_GPUS = {"trainer": "device=cuda nnodes=2 n_gpus_per_node=4", "data": "val_files=[v.parquet]"}

# Jobs in which every key does something, since some keys exclude others.
PPO_BY_TOKENS = {
    "data": """train_files=[a.parquet] train_batch_size=64 max_prompt_length=100 max_response_length=200 truncation=left
        prompt_key=p image_key=i return_raw_chat=false val_batch_size=8 seed=1 train_max_samples=90 val_max_samples=9
        apply_chat_template_kwargs.enable_thinking=false""",
    MODEL: """path=a/b trust_remote_code=true override_config.max_position_embeddings=4096
        override_config.rope_scaling.factor=4.0 enable_gradient_checkpointing=false""",
    ACTOR: """ppo_mini_batch_size=16 ppo_epochs=2 use_dynamic_bsz=true ppo_max_token_len_per_gpu=900 clip_ratio=0.3
        ulysses_sequence_parallel_size=2 clip_ratio_high=0.28 clip_ratio_c=10 loss_agg_mode=seq-mean-token-sum-norm
        loss_scale_factor=50 entropy_coeff=0.01 use_kl_loss=true kl_loss_coef=0.1 kl_loss_type=k2 grad_clip=0.5
        optim.lr=0.001 optim.weight_decay=0.1 optim.lr_warmup_steps=5 checkpoint.save_contents=[model,hf_model]""",
    f"{ACTOR}.fsdp_config": "param_offload=true optimizer_offload=true fsdp_size=4 model_dtype=bf16",
    ROLLOUT: """name=vllm n=4 temperature=0.7 top_p=0.9 top_k=20 log_prob_use_dynamic_bsz=true
        log_prob_max_token_len_per_gpu=1000 tensor_model_parallel_size=2 gpu_memory_utilization=0.6
        max_num_batched_tokens=4096 enable_chunked_prefill=false disable_log_stats=false enforce_eager=true
        load_format=safetensors max_num_seqs=64 max_model_len=250 free_cache_engine=false""",
    f"{ROLLOUT}.val_kwargs": "n=2 do_sample=true temperature=0.6 top_p=0.7 top_k=5",
    REF: """log_prob_use_dynamic_bsz=true log_prob_max_token_len_per_gpu=1100 ulysses_sequence_parallel_size=4
        fsdp_config.param_offload=true""",
    "critic": """model.path=a/c optim.lr=0.01 optim.lr_warmup_steps_ratio=0.1 use_dynamic_bsz=true cliprange_value=0.2
        ppo_max_token_len_per_gpu=1200 forward_max_token_len_per_gpu=1300 model.enable_gradient_checkpointing=false
        model.fsdp_config.param_offload=true model.fsdp_config.optimizer_offload=true""",
    "algorithm": """gamma=0.9 lam=0.8 use_kl_in_reward=true kl_penalty=abs kl_ctrl.kl_coef=0.1 kl_ctrl.type=adaptive
        kl_ctrl.target_kl=0.2 kl_ctrl.horizon=100""",
    "reward_model": """enable=true model.path=a/r micro_batch_size_per_gpu=4 use_dynamic_bsz=false num_workers=3
        model.fsdp_config.param_offload=true enable_resource_pool=true n_gpus_per_node=2 nnodes=3""",
    "custom_reward_function": "path=r.py name=f reward_kwargs.k=1",
    "trainer": """total_epochs=2 total_training_steps=9 save_freq=3 test_freq=4 val_before_train=false critic_warmup=2
        log_val_generations=5 project_name=p experiment_name=e logger=[wandb,file,tensorboard]
        default_local_dir=d resume_mode=resume_path resume_from_path=d/global_step_3 validation_data_dir=v""",
    "ray_kwargs": "ray_init.runtime_env.py_executable=python3",
    f"{ACTOR}.fsdp_config.mixed_precision": "param_dtype=bf16 reduce_dtype=bf16",
    "global_profiler": "steps=[1,2] save_path=traces",
    f"{ACTOR}.profiler": "ranks=[0] tool_config.torch.contents=[cpu,memory]",
}
DAPO_BY_ROWS = {
    "data": "gen_batch_size=2048 filter_overlong_prompts=true shuffle=false",
    MODEL: "lora_rank=8 lora_alpha=4 target_modules=[q_proj]",
    ACTOR: """use_dynamic_bsz=false ppo_micro_batch_size_per_gpu=2 policy_loss.loss_mode=gspo clip_ratio_low=0.1
        use_kl_loss=true optim.lr_warmup_steps_ratio=0.1 fsdp_config.forward_prefetch=true""",
    ROLLOUT: "name=sglang log_prob_micro_batch_size_per_gpu=3 engine_kwargs.sglang.attention_backend=triton",
    f"{ROLLOUT}.multi_turn": """tool_config_path=t.yaml interaction_config_path=i.yaml format=hermes max_user_turns=2
        max_assistant_turns=3 max_tool_response_length=99 max_parallel_calls=2""",
    REF: "log_prob_micro_batch_size_per_gpu=4",
    "algorithm": """adv_estimator=grpo norm_adv_by_std_in_grpo=false filter_groups.enable=true filter_groups.metric=acc
        filter_groups.max_num_gen_batches=10""",
    CORRECTION: """rollout_is=sequence rollout_is_threshold='3.0' rollout_is_batch_normalize=true rollout_rs=token_k1
        rollout_rs_threshold='0.5_2'""",
    "reward_model": """reward_manager=dapo overlong_buffer.enable=true overlong_buffer.len=9
        overlong_buffer.penalty_factor=1 reward_kwargs.max_resp_len=400""",
}
GLOBAL_SIZES = {
    MODEL: "lora_adapter_path=a/l",
    ACTOR: "ppo_micro_batch_size=16",
    ROLLOUT: "log_prob_micro_batch_size=24",
    REF: "log_prob_micro_batch_size=32",
    "critic": "ppo_micro_batch_size_per_gpu=5 forward_micro_batch_size=48",
    "algorithm": "use_kl_in_reward=true rollout_correction.bypass_mode=true rollout_correction.loss_type=reinforce",
}
VALIDATION = {
    "trainer": "val_only=true",
    "reward_model": "reward_manager=dapo",
    "reward_model.reward_kwargs.overlong_buffer_cfg": "enable=true len=9 penalty_factor=1",
}
HINTS = {
    "data": "filter_overlong_prompts_workers=4 use_shm=true return_multi_modal_inputs=false",
    MODEL: """use_remove_padding=false use_fused_kernels=true use_shm=true use_liger=true enable_activation_offload=true
        fused_kernel_options.impl_backend=triton tiled_mlp.enabled=true""",
    ACTOR: """strategy=fsdp2 entropy_checkpointing=true calculate_entropy=true
        fsdp_config.grad_offload=true fsdp_config.use_orig_params=true fsdp_config.wrap_policy.min_num_params=1""",
    ROLLOUT: """mode=sync layered_summon=true calculate_log_probs=true multi_stage_wake_up=true
        cudagraph_capture_sizes=[8] checkpoint_engine.backend=nccl""",
    REF: "strategy=fsdp2 entropy_from_logits_with_chunking=true",
    "critic": "strategy=fsdp2 model.use_remove_padding=false",
    "reward_model": "use_reward_loop=false model.use_remove_padding=false",
    "reward_model.rollout": """name=vllm tensor_model_parallel_size=1 gpu_memory_utilization=0.8 prompt_length=9
        response_length=9""",
    "trainer": "balance_batch=false use_legacy_worker_impl=disable use_v1=false v1.sampler.max_off_policy_threshold=2",
    f"{ACTOR}.fsdp_config": "turbo_config.model.fused=true mixed_precision.buffer_dtype=fp32 seed=1 qat.mode=w4a4",
    f"{ROLLOUT}.profiler": "enable=true ranks=[0] tool_config.torch.discrete=true",
    "transfer_queue": "enable=true",
}
# Each with the spelling that stands in the tables above.
RESPELT = {
    f"{ACTOR}.optim.clip_grad": f"{ACTOR}.grad_clip",
    f"{ACTOR}.checkpoint.contents": f"{ACTOR}.checkpoint.save_contents",
    **{f"{r}.fsdp_config.ulysses_sequence_parallel_size": f"{r}.ulysses_sequence_parallel_size" for r in (ACTOR, REF)},
    "critic.fsdp.": "critic.model.fsdp_config.",
    "reward.custom_reward_function.": "custom_reward_function.",
    "reward.reward_manager.name": "reward_model.reward_manager",
    "reward.reward_kwargs.overlong_buffer_cfg.": "reward_model.overlong_buffer.",
    "reward.reward_kwargs.": "reward_model.reward_kwargs.",
    "reward.num_workers": "reward_model.num_workers",
    "reward.reward_model.model_path": "reward_model.model.path",
    "reward.reward_model.": "reward_model.",
}
REFUSED = {
    "no Megatron": f"{ACTOR}.megatron.use_mbridge=true critic.megatron.use_mbridge=true model_engine=megatron",
    "frames as images": "data.video_key=v",
    "torch's profiler": f"global_profiler.tool=nsys {ACTOR}.profiler.tool=torch_memory",
    "quantise the exported model": f"{ACTOR}.fsdp_config.qat.enable=true",
    "multi-token prediction": f"{MODEL}.mtp.enable=true",
    "max_staleness": "trainer.v1.trainer_mode=separate_async",
    "lora_rank": f"{MODEL}.lora.rank=8",
    "rollout_data_dir": "skip.rollout.enable=true",
    "always samples": f"{ROLLOUT}.do_sample=false",
}
REFUSED_VALUES = {
    "no Megatron": f"{ACTOR}.strategy=megatron critic.strategy=megatron",
    "metrics.jsonl": "trainer.logger=[clearml]",
    "select against long answers": f"{ROLLOUT}.over_sample_rate=0.1",
    "CUDA": "trainer.device=npu",
}


def overrides(*tables):
    return [f"{prefix}.{each}" for table in tables for prefix, text in table.items() for each in text.split()]


def respelt(override):
    new, old = next((pair for pair in RESPELT.items() if override.startswith(pair[1])), ("", ""))
    return new + override.removeprefix(old)


def unused_in(config):
    layout = resolve_layout(config)
    listed = unused_keys(config, layout, resolve_passes(config, layout))
    return [setting.partition("=")[0] for settings in listed.values() for setting in settings]


def lookup(config, name):
    parent, _, last = name.rpartition(".")
    return (lookup(config, parent) if parent else config)[last]


@pytest.mark.parametrize("job", [PPO_BY_TOKENS, DAPO_BY_ROWS, GLOBAL_SIZES, VALIDATION])
def test_keys_that_have_an_effect(job):
    config = load_config(typed := overrides(ON_GPUS, job))
    for name, _, text in (each.partition("=") for each in typed):
        assert lookup(config, verl_aliases.canonical(name)) == yaml.safe_load(text), name
    assert unused_in(config) == []
    if job in (PPO_BY_TOKENS, DAPO_BY_ROWS):
        assert load_config([*map(respelt, typed)]) == config


def test_hints_are_listed_as_unused():
    listed = unused_in(load_config([*overrides(ON_GPUS), *map(respelt, overrides(HINTS))]))
    names = [each.partition("=")[0] for each in overrides(HINTS)]
    assert [name for name in names if not any(is_under(name, key) for key in listed)] == []


@pytest.mark.parametrize("table", [REFUSED, REFUSED_VALUES], ids=["keys", "values"])
def test_what_hpo_lacks_is_refused_by_name(table):
    with pytest.raises(ConfigError) as refusal:
        load_config(" ".join(table.values()).split())
    for reason, text in table.items():
        for name in (each.partition("=")[0] for each in text.split()):
            assert re.search(rf"^{name}\S* is not supported: .*{reason}", str(refusal.value), re.MULTILINE), name


def test_a_refused_key_may_ask_for_what_hpo_does_anyway():
    harmless = f"""model_engine=dp data.video_key=videos global_profiler.tool=torch
        {ROLLOUT}.data_parallel_size=1 {ROLLOUT}.do_sample=True {ACTOR}.shuffle=False {MODEL}.lora.merge=True
        {ACTOR}.checkpoint.load_contents=[model,optimizer,extra] ray_kwargs.ray_init.runtime_env.py_executable=null"""
    config = load_config(harmless.split())
    assert config == Config(ray_kwargs=config.ray_kwargs, trainer=load_config().trainer)


def test_the_tables_agree_with_the_schema():
    names = [name for name, _, _ in walk(Config())]
    for alias in verl_aliases.ALIASES:
        assert any(is_under(name, verl_aliases.canonical(alias)) for name in names), alias
        assert not any(is_under(name, alias) for name in names), alias
    for keys in (*(refusal.keys for refusal in verl_aliases.REFUSED), *verl_aliases.UNUSED.values()):
        for key in keys:
            assert verl_aliases.canonical(key) == key and not any(is_under(name, key) for name in names), key
    for name, values in verl_aliases.VALUE_ALIASES.items():
        assert all(value_at(quick_config([f"{name}={real}"]), name) == real for real in values.values())


def test_the_critics_pass_for_values_has_sizes_of_its_own():
    config = quick_config(["critic.ppo_max_token_len_per_gpu=50", "critic.forward_max_token_len_per_gpu=70"])
    passes = resolve_passes(config, resolve_layout(config))
    assert (passes.critic.batching.max_tokens, passes.values.max_tokens) == (50, 70)


@pytest.mark.filterwarnings("error")
def test_a_yaml_file_written_for_verl_in_its_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (presets := tmp_path / "verl" / "trainer" / "config").mkdir(parents=True)
    (presets / "ppo_trainer.yaml").write_text("algorithm: {_target_: of.verl}")
    (tmp_path / "tools.yaml").write_text(
        "hydra: {searchpath: ['file://verl/trainer/config', 'pkg://verl.trainer.config']}\n"
        "defaults: [ppo_trainer, _self_]\n"
        "critic: {fsdp: {ulysses_sequence_parallel_size: 2}}\n"
        "actor_rollout_ref: {rollout: {name: sglang_async, multi_turn: {max_turns: 5, format: qwen}}}\n"
    )
    config = parse_command_line([f"--config-path={tmp_path}", "--config-name=tools"])
    rollout = config.actor_rollout_ref.rollout
    assert (rollout.name, rollout.multi_turn.max_assistant_turns, rollout.multi_turn.format) == ("sglang", 5, "hermes")
    assert config.critic.ulysses_sequence_parallel_size == 2


def test_verls_own_presets_by_name():
    assert load_config(["trainer.seed=3"], "ppo_trainer.yaml", "config").trainer.seed == 3
    with pytest.raises(ConfigError, match="hpo has no Megatron backend"):
        load_config([], "ppo_megatron_trainer.yaml", "./config")


@pytest.mark.parametrize("key", [f"{MODEL}.path", "critic.model.path"])
@pytest.mark.parametrize("inside", ["", "global_step_10", "global_step_10/actor", "global_step_10/actor/huggingface"])
def test_a_verl_checkpoint_is_refused_as_a_model(tmp_path, key, inside):
    for step in ("global_step_9", "global_step_10"):
        (described := tmp_path / step / "actor" / "huggingface").mkdir(parents=True)
        (described / "config.json").write_text("{}")
        (described.parent / "model_world_size_8_rank_0.pt").touch()

    def problems():
        config = quick_config([f"{key}={tmp_path / inside}"])
        return "\n".join(obstacles(config, resolve_layout(config)))

    assert re.search(f"{key}: .* is a verl checkpoint.*--local_dir {described.parent} ", problems())
    (described / "model.safetensors").touch()  # As with hf_model in save_contents.
    assert ("verl checkpoint" in problems()) == (not inside.endswith("huggingface"))


def test_an_unused_spelling_that_a_file_leaves_null_undoes_nothing(tmp_path):
    tree = {"reward": {"reward_manager": {"name": "M", "module": {"path": "m.py"}}}}
    tree["reward_model"] = dict.fromkeys(("reward_loop_module_path", "reward_loop_class_name", "enable")) | {
        "nnodes": 0
    }
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump(tree))
    reward = load_config([], "mine", tmp_path).reward_model
    assert (reward.manager_file, reward.reward_manager, reward.enable) == ("m.py", "M", False)


@pytest.mark.parametrize(
    ("command", "is_kept"),
    [("uv -v run --frozen --all-packages --extra vllm --extra fsdp", False), ("uv run --extra mine", True)],
)
def test_ray_does_not_build_verls_environment(command, is_kept, capsys):
    config = load_config([*overrides(ON_GPUS), f"ray_kwargs.ray_init.runtime_env.py_executable='{command}'"])
    assert config.ray_kwargs.init_arguments == {"runtime_env": {"py_executable": command if is_kept else None}}
    config.trainer.dry_run = True
    run_ppo(config)
    assert (f"Ray starts them with `{command}`" if is_kept else "py_executable is left out") in capsys.readouterr().out


def test_without_the_models_config_no_fast_path_of_the_model_is_called_on(model_folder, capsys):
    for path, state in (("nobody/nothing", "not checked"), (model_folder(), "on")):
        run_ppo(quick_config([f"{MODEL}.path={path}", "trainer.dry_run=true"]))
        assert re.findall("(?:Shared prefix|a group): (on|not checked)", capsys.readouterr().out) == [state] * 2


def test_a_plug_ins_own_keys_may_stand_beside_hpos():
    mine = ["plugins=[mine.py]", "algorithm.adv_estimator=mine", f"{ACTOR}.policy_loss.loss_mode=mine"]
    config = load_config([*mine, "+algorithm.quantile=0.7", f"+{ACTOR}.policy_loss.beta=2"])
    assert config.algorithm.adv_kwargs == {"quantile": 0.7} and config.algorithm.get("quantile") == 0.7
    assert config.actor_rollout_ref.actor.policy_loss.beta == 2 and config.algorithm.get("other", 1) == 1
    for wrong in ([*mine, "algorithm.gama=0.9"], ["+algorithm.quantile=0.7"], [*mine, "+data.quantile=1"]):
        with pytest.raises(ConfigError, match="Unknown key"):
            load_config(wrong)


def test_a_null_that_says_nothing_is_accepted_and_one_that_cannot_hold_is_refused():
    nulls = [f"{name}=null" for name in ("data.sampler", "data.custom_cls", "reward_model.reward_loop_class_name")]
    assert load_config([*nulls, "reward_model.reward_manager=prime"]).reward_model.reward_manager == "prime"
    assert load_config(["reward.reward_model.model.input_tokenizer=null"]).reward_model.model.input_tokenizer is None
    with pytest.raises(ConfigError, match="timeout=None has the wrong type"):
        load_config(["reward_model.timeout=null"])


@pytest.mark.parametrize("recomputes", [True, False])
def test_turbos_recomputation_is_gradient_checkpointing(recomputes):
    turbo = f"+{ACTOR}.fsdp_config.turbo_config.memory.recompute={recomputes}"
    config = load_config([turbo, f"{MODEL}.enable_gradient_checkpointing=false"])
    assert config.actor_rollout_ref.model.enable_gradient_checkpointing is recomputes
