import math
import subprocess
import sys

import pytest

from hpo.errors import ConfigError
from hpo.plan.layout import resolve_layout
from hpo.plan.passes import resolve_passes
from hpo.trainer.main_ppo import run_ppo
from tests.support.runs import ACTOR, MODEL, ROLLOUT, quick_config

BASE = ["trainer.device=cpu", "algorithm.adv_estimator=grpo"]


@pytest.fixture
def plan(capsys):
    def printed(*overrides):
        run_ppo(quick_config([*BASE, "trainer.dry_run=true", *overrides]))
        return capsys.readouterr().out

    return printed


@pytest.mark.parametrize(
    ("argument", "status"), [("trainer.dry_run=true", 0), ("trainer.typo=1", 1), ("data.train_files=absent.parquet", 1)]
)
def test_the_plan_and_config_errors_come_without_torch(tmp_path, argument, status):
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "hpo.trainer.main_ppo",
        "--config-name",
        "quickstart",
        argument,
    ]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == status
    assert "hydra" in imported and not imported & {"torch", "transformers", "ray"}
    assert "Traceback" not in result.stderr
    assert (
        "4 prompts x 8 samples = 32 samples" in result.stdout
        if status == 0
        else argument.partition("=")[0] in result.stderr
    )
    assert not list(tmp_path.iterdir())


def test_the_arithmetic_of_a_long_context_job(plan):
    sizes = [
        "data.train_batch_size=32",
        "data.max_prompt_length=65536",
        "data.max_response_length=4096",
        f"{ROLLOUT}.n=8",
    ]
    layout = ["trainer.n_gpus_per_node=8", f"{ACTOR}.ulysses_sequence_parallel_size=4", f"{ROLLOUT}.name=sglang"]
    text = plan(*sizes, *layout, f"{ACTOR}.ppo_mini_batch_size=8", f"{ACTOR}.ppo_max_token_len_per_gpu=22528")
    for part in (
        "32 prompts x 8 samples = 256 samples",
        "4 optimiser steps: 1 pass over 4 mini-batches of 8 prompts (64 samples)",
        f"runs {32 * 163_840:,} tokens, where separate rows would be {32 * 557_056:,}",
        "A budget of 98,304 tokens would keep it whole",
        "up to 90,112 tokens",
        "8 workers on cpu",
        "data parallel size 2",
        "old log-prob pass: off, because a batch has several updates",
    ):
        assert part in text
    assert "pip install '.[sglang]'" in text.partition("A real run here would stop")[2]


def test_keys_without_effect_are_listed_with_the_reason(plan):
    idle = [
        f"{ROLLOUT}.tensor_model_parallel_size=2",
        f"{ACTOR}.kl_loss_coef=0.5",
        "critic.optim.lr=0.1",
        "algorithm.lam=0.5",
    ]
    idle += [f"{ACTOR}.ppo_micro_batch_size_per_gpu=2", "trainer.test_freq=5"]
    unused = plan(*idle, f"{ACTOR}.use_dynamic_bsz=true", f"{ACTOR}.entropy_coeff=0.1").partition("Unused here")[2]
    assert all(setting in unused for setting in idle)
    assert "kl_loss_coef=0.5: use_kl_loss is false" in unused
    assert "entropy_coeff" not in unused
    assert "Unused here" not in plan()


def test_the_plan_names_pools_shards_and_adapters(plan):
    settings = ["algorithm.adv_estimator=gae", f"{ACTOR}.use_kl_loss=true", f"{MODEL}.lora_rank=8"]
    settings += ["trainer.nnodes=2", "trainer.n_gpus_per_node=4", f"{ACTOR}.fsdp_config.fsdp_size=4"]
    text = plan(
        *settings, f"{ACTOR}.ring_attention_size=2", "critic.enable_resource_pool=true", "critic.n_gpus_per_node=2"
    )
    for part in (
        "10 workers on cpu",
        "2 nodes x 4 workers for: actor, reference, engine.",
        "1 node x 2 workers for: critic.",
        "The actor: 2 copies, each in 4 shards; LoRA of rank 8; 2 workers share each sequence",
        "The reference: the actor with its adapter off",
        "The critic: in 2 shards; 2 workers share each sequence (Ulysses 1 x ring 2); data parallel size 1.",
    ):
        assert part in text
    assert "Unused here" not in text


@pytest.mark.parametrize(
    ("context", "setting", "reason"),
    [
        ([], f"{ACTOR}.fsdp_config.param_offload=True", "there is no GPU"),
        ([], f"{ACTOR}.fsdp_config.fsdp_size=8", "one worker holds the whole model"),
        ([], "trainer.max_restarts=2", "one worker runs without Ray"),
        ([], f"{MODEL}.lora_alpha=4", "lora_rank is 0"),
        ([f"{MODEL}.lora_adapter_path=a/b"], f"{MODEL}.lora_rank=4", "the saved adapter has its own"),
        ([], "reward_model.model.path=a/b", "reward_model.enable is false"),
        (["algorithm.adv_estimator=gae"], "critic.nnodes=2", "enable_resource_pool is false"),
    ],
)
def test_a_key_of_the_layout_that_does_nothing_is_listed(plan, context, setting, reason):
    assert f"{setting}: {reason}" in plan(*context, setting)


def test_a_clusters_gpus_decide_the_layout_for_a_head_that_has_none(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "auto")
    monkeypatch.setattr("hpo.plan.layout.gpu_count", lambda: 0)
    layouts = [resolve_layout(quick_config([]), cluster_gpus) for cluster_gpus in (8, 1, 0)]
    assert [(each.device, each.workers, each.launcher, list(each.obstacles())) for each in layouts] == [
        ("cuda", 8, "ray", []),
        ("cuda", 1, "ray", []),
        ("cpu", 1, "inline", []),
    ]


def test_the_plan_reads_a_local_models_config(plan, model_folder):
    model = f"{MODEL}.path={model_folder()}"
    assert "Shared prefix: on" in plan(model) and "Memory at full length\n  Each worker needs about" in plan(model)
    assert "off, because its RoPE (dynamic)" in plan(
        model, f"{MODEL}.override_config={{rope_scaling: {{type: dynamic}}}}"
    )
    assert "max_position_embeddings is 1,024" in plan(model, "data.max_prompt_length=600")
    assert "its config is not on this machine" in plan(f"{MODEL}.path=/absent")


def test_a_dry_run_says_that_it_has_not_seen_a_data_set_classs_images(plan, model_folder):
    model, doubt = f"{MODEL}.path={model_folder()}", "Whether the model can take images"
    assert doubt in plan(model, "data.custom_cls.path=rows.py", "data.custom_cls.name=Rows")
    assert doubt not in plan(model)


def test_a_dry_run_on_cpu_says_that_a_replica_would_span_nodes(plan):
    settings = ["trainer.device=cpu", "trainer.nnodes=4", "trainer.n_gpus_per_node=8", f"{ROLLOUT}.name=vllm"]
    assert "On GPUs this job is refused" in plan(*settings, f"{ROLLOUT}.tensor_model_parallel_size=16")
    assert "On GPUs this job is refused" not in plan(*settings, f"{ROLLOUT}.tensor_model_parallel_size=4")


def test_a_dry_run_says_that_a_plug_in_may_know_the_family(plan, model_folder):
    model, doubt = f"{MODEL}.path={model_folder('gpt2')}", "Whether the plug-ins register this model's family"
    assert doubt in plan(model, "plugins=examples/family.py") and doubt not in plan(model)


def test_the_plan_gives_the_micro_batches_that_the_plain_path_runs(plan, model_folder):
    plain = [f"{MODEL}.path={model_folder()}", f"{MODEL}.override_config={{rope_scaling: {{type: dynamic}}}}"]
    assert "A micro-batch holds up to 16,384 tokens" in plan(*plain)
    on_two = plan(*plain, "trainer.n_gpus_per_node=2")
    assert "A micro-batch holds up to 16,384 tokens" in on_two and "Shared prefix: off" in on_two


@pytest.mark.parametrize(
    ("overrides", "update", "reference"),
    [
        ([], (16384, None), (16384, None)),
        ([f"{ACTOR}.ppo_micro_batch_size_per_gpu=2"], (2048, None), (2048, None)),
        ([f"{ACTOR}.ppo_micro_batch_size=2", f"{MODEL}.share_prefix=false"], (None, 2), (None, 2)),
        ([f"{ACTOR}.ppo_max_token_len_per_gpu=99"], (99, None), (99, None)),
        (["actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu=3"], (16384, None), (3072, None)),
        (
            [f"{ACTOR}.ppo_micro_batch_size=2", "actor_rollout_ref.ref.log_prob_max_token_len_per_gpu=7"],
            (2048, None),
            (7, None),
        ),
    ],
)
def test_log_prob_passes_follow_the_actor_unless_set(overrides, update, reference):
    config = quick_config([*BASE, *overrides])
    passes = resolve_passes(config, resolve_layout(config))
    assert [(b.max_tokens, b.max_rows) for b in (passes.actor.batching, passes.reference)] == [update, reference]
    assert passes.actor.mini_batch_prompts == 256


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (f"{ACTOR}.use_dynamic_bsz=false", "ppo_micro_batch_size_per_gpu must be set"),
        (f"{ACTOR}.ring_attention_size=2", "does not divide"),
        ("trainer.nnodes=2", "trainer.nnodes=2 needs a Ray cluster"),
        (f"{ACTOR}.fsdp_config.fsdp_size=0", "fsdp_size=0 does not divide"),
        (f"{MODEL}.lora_adapter_path=./absent", "not a folder with an adapter_config.json"),
        (f"{ROLLOUT}.name=vllm", "needs the vllm package"),
        (f"{MODEL}.path=./absent", "not a folder with a config.json"),
        ("custom_reward_function.path=absent.py", "absent.py does not exist"),
    ],
)
def test_a_real_run_stops_at_what_it_cannot_do(override, message):
    with pytest.raises(ConfigError, match=message):
        run_ppo(quick_config([*BASE, override]))


@pytest.mark.parametrize(
    ("installed", "device", "engine"),
    [
        (("vllm", "sglang"), "cuda", "vllm"),
        (("sglang",), "cuda", "sglang"),
        ((), "cuda", "torch"),
        (("vllm",), "cpu", "torch"),
    ],
)
def test_auto_is_an_installed_engine_on_gpu(monkeypatch, installed, device, engine):
    monkeypatch.setattr("hpo.config.engines.is_installed", installed.__contains__)
    assert resolve_layout(quick_config([f"trainer.device={device}"])).engine == engine


@pytest.mark.parametrize(
    ("engine", "sampling", "excess"),
    [
        ("vllm", ["temperature=0.6", "top_p=0.5"], math.log(2)),
        ("vllm", ["temperature=0.6", "top_k=5"], math.inf),
        ("vllm", ["temperature=0.6"], 0),
        ("vllm", ["top_p=0.5"], 0),
        ("sglang", ["temperature=0.6", "top_p=0.5"], 0),
    ],
)
def test_the_plan_says_when_log_probs_are_truncated(plan, engine, sampling, excess):
    settings = [f"{ROLLOUT}.{each}" for each in (f"name={engine}", *sampling)]
    config = quick_config(settings)
    assert resolve_passes(config, resolve_layout(config)).log_prob_excess == pytest.approx(excess)
    assert ("after top-k and top-p" in plan(*settings)) == bool(excess)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("tensor_model_parallel_size=4", "does not divide the 2 GPUs"),
        ("engine_kwargs={block_size: 32}", "goes under its engine's name"),
        ("engine_kwargs={vllm: {dtype: half}}", "Use actor_rollout_ref.rollout.dtype"),
    ],
)
def test_engine_settings_that_cannot_work_are_refused(plan, setting, message):
    with pytest.raises(ConfigError, match=message):
        plan("trainer.device=cuda", "trainer.n_gpus_per_node=2", f"{ROLLOUT}.name=vllm", f"{ROLLOUT}.{setting}")
