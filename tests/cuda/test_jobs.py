"""Whole jobs of one worker on the pretend GPU. A feature that touches a device adds its job to `JOBS`."""

import gc
import os

import pytest
import torch
from safetensors.torch import load_file

from hpo.errors import ConfigError, OutOfMemory
from hpo.parallel import flops
from tests.support import tiny
from tests.support.fake_cuda.jobs import run_job
from tests.support.runs import ACTOR, MODEL, ROLLOUT, without_timing
from tests.support.sft import SFTJob
from tests.support.steps import ALL_TERMS, GAE
from tests.support.vision import image_settings

REF = "actor_rollout_ref.ref"
SHORT = "data.max_response_length=4"
ONE_STEP, TWO_STEPS = "trainer.total_training_steps=1", "trainer.total_training_steps=2"
FUSED = {("forward", torch.bfloat16), ("backward", torch.bfloat16)}
# For each job: the model, the overrides, and whether its attention goes through the variable-length kernel.
JOBS = {
    "grpo": ("llama", [f"{ROLLOUT}.top_p=0.9", "algorithm.rollout_correction.rollout_is=token"], True),
    "critic and reference": ("qwen3", [GAE, *ALL_TERMS, f"{ACTOR}.ppo_mini_batch_size=1"], True),
    "lora with windows": ("gemma3_text", [f"{MODEL}.lora_rank=2", *ALL_TERMS, TWO_STEPS], True),
    "experts": ("qwen3_moe", [f"{ACTOR}.policy_loss.loss_mode=gspo"], True),
    "recorded experts": ("mixtral", [f"{ACTOR}.router_replay.mode=R2", f"{ACTOR}.ppo_epochs=2"], True),
    "the engine's experts": ("qwen3_moe", [f"{ACTOR}.router_replay.mode=R3"], True),
    "weights in bf16": ("qwen2", [f"{ACTOR}.fsdp_config.model_dtype=bf16", TWO_STEPS], True),
    "chosen tokens": ("mistral", [f"{ACTOR}.policy_loss.loss_mode=clip_cov", f"{MODEL}.share_prefix=false"], True),
    "a token baseline": (
        "llama",
        ["algorithm.adv_estimator=optimal_token_baseline", f"{ACTOR}.policy_loss.loss_mode=dppo_kl"],
        True,
    ),
    "the plain path": ("soft_cap", [GAE, f"{ROLLOUT}.n=1"], False),
}


def assert_trained(rows, gap=0.03):
    assert rows and all(row["actor/grad_norm"] > 0 and not row["actor/skipped_updates"] for row in rows)
    assert all(row["rollout/logprob_diff_mean"] < gap for row in rows)


@pytest.mark.parametrize("name", JOBS)
def test_a_job_trains_in_bf16(gpu, job, model_folder, name):
    model, overrides, is_packed = JOBS[name]
    run = gpu(run_job, job, f"{MODEL}.path={model_folder(model)}", SHORT, ONE_STEP, *overrides)
    assert_trained(run.metrics)
    assert run.kernel_calls.keys() == (FUSED if is_packed else set())
    assert run.products[torch.bfloat16] > run.products.get(torch.float32, 0)  # RoPE, a value head and adapters.


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen2_5_vl", "gemma3", "idefics3"])
def test_a_job_trains_on_images_in_bf16(gpu, job, vision_folder, name):
    small_budget = f"{ACTOR}.ppo_max_token_len_per_gpu=56"  # Pictures then last from one micro-batch to the next.
    run = gpu(run_job, job, *image_settings(job, vision_folder(name)), SHORT, ONE_STEP, small_budget, *ALL_TERMS)
    assert_trained(run.metrics)
    assert run.kernel_calls.keys() == FUSED


@pytest.mark.parametrize("model", ["llama", "gpt2"], ids=["packed", "plain"])
def test_a_turn_is_trained_at_its_own_temperature(gpu, job, model_folder, model):
    code = """
        from hpo.agents import Agent

        class Hot(Agent):
            async def run(self, episode):
                await episode.generate(episode.prompt.token_ids, temperature=1 + episode.number)
                episode.reward(episode.number)
    """
    settings = [f"{MODEL}.path={model_folder(model)}", f"{ROLLOUT}.agent.path={job.write('hot.py', code)}"]
    assert_trained(gpu(run_job, job, *settings, SHORT, ONE_STEP, *ALL_TERMS).metrics)


@pytest.mark.parametrize("mode", ["k3", "forward_kl_topk"])
def test_a_job_distils_in_bf16(gpu, job, model_folder, mode):
    settings = ["distillation.enabled=true", f"distillation.distillation_loss.loss_mode={mode}", SHORT, ONE_STEP]
    settings.append(f"distillation.teacher_models={{teacher_model: {{model_path: {model_folder('granite')}}}}}")
    run = gpu(run_job, job, *settings, f"data.val_files={job.data}", "data.val_max_samples=2")
    assert_trained(run.metrics[1:])
    assert run.metrics[0]["val-core/distillation/loss"] > 0 and run.metrics[1]["distillation/loss"] > 0


def test_sft_in_bf16_has_about_the_loss_that_a_cpu_has(gpu, tmp_path, model_folder):
    job = SFTJob(tmp_path, model_folder())
    settings = [ONE_STEP, f"data.val_files={job.data}"]
    run, (want,) = gpu(run_job, job, *settings), job.run(*settings, name="cpu")
    assert run.kernel_calls.keys() == FUSED
    assert all(run.metrics[0][name] == pytest.approx(want[name], rel=0.02) for name in ("train/loss", "val/loss"))


def test_in_fp32_a_job_is_the_one_that_a_cpu_runs(gpu, job):
    settings = [SHORT, GAE, *ALL_TERMS, f"data.val_files={job.data}", "data.val_max_samples=2"]
    fp32 = [f"{role}.fsdp_config.dtype=fp32" for role in (ACTOR, REF, "critic")]
    got, want = gpu(run_job, job, *settings, *fp32).metrics, job.run(*settings, name="cpu")
    for ours, theirs in zip(without_timing(got), without_timing(want), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("encoder", [False, True])
def test_a_reward_model_scores_as_on_a_cpu(gpu, job, tokenizer, encoder):
    folder = job.folder / "reward_model"
    tiny.save_encoder_reward_model(folder) if encoder else tiny.save_reward_model("llama", tokenizer, folder)
    settings = ["reward_model.enable=true", f"reward_model.model.path={folder}", ONE_STEP]
    settings += [SHORT, f"{ACTOR}.fsdp_config.dtype=fp32", "reward_model.fsdp_config.param_offload=true"]
    (got,), (want,) = gpu(run_job, job, *settings).metrics, job.run(*settings, name="cpu")
    for name in ("critic/score/min", "critic/score/max"):
        assert got[name] == pytest.approx(want[name], abs=0.05) and got[name] != want[name]


def test_offload_frees_memory_and_a_resume_exports_the_same_weights(gpu, job, model_folder):
    settings = [SHORT, GAE, *ALL_TERMS, "trainer.save_freq=1"]
    offload = [f"{role}.fsdp_config.param_offload=true" for role in (ACTOR, REF, "critic")]
    offload += [f"{role}.fsdp_config.optimizer_offload=true" for role in (ACTOR, "critic")]
    resident = gpu(run_job, job, *settings)
    resume = ["trainer.resume_mode=resume_path", f"trainer.resume_from_path={job.folder / 'run/global_step_1'}"]
    offloaded = gpu(lambda: run_job(job, *settings, *offload, *resume, name="resumed"))
    assert offloaded.metrics[-1]["step"] == 2 and job.has_same_weights("run", "resumed")
    start = load_file(model_folder() / "model.safetensors")
    assert any(not weight.equal(start[name].to(weight.dtype)) for name, weight in job.weights().items())
    critics_state = 3 * sum(weight.nbytes for weight in start.values())
    assert offloaded.peak_memory < resident.peak_memory - critics_state


def test_partial_rollouts_go_on_under_new_weights(gpu, job):
    settings = ["async_training.max_staleness=1", "async_training.partial_rollout=true"]
    run = gpu(run_job, job, SHORT, *settings, "trainer.total_training_steps=3", *ALL_TERMS)
    assert_trained(run.metrics[:1])  # The later steps may have no token from the current weights to compare.
    assert all(row["actor/grad_norm"] > 0 for row in run.metrics)
    assert max(row["rollout/staleness_max"] for row in run.metrics) == 1


def test_before_ampere_the_default_is_fp32(gpu, job, model_folder):
    run = gpu(run_job, job, f"{MODEL}.path={model_folder('mixtral')}", SHORT, card="T4")
    assert_trained(run.metrics, gap=1e-5)
    assert not run.kernel_calls


def test_before_ampere_bf16_runs_for_a_user_who_asks_for_it(gpu, job):
    def run():
        with pytest.MonkeyPatch.context() as patch:  # Timing large products in its place would take many seconds.
            patch.setitem(flops._PEAK_RATES[torch.bfloat16], "T4", 1e12)
            return run_job(job, SHORT, ONE_STEP, f"{ACTOR}.fsdp_config.dtype=bf16")

    run = gpu(run, card="T4")
    assert_trained(run.metrics)
    assert not run.kernel_calls


def test_a_job_that_does_not_fit_says_what_to_change(gpu, job):
    def run():
        gc.collect()
        os.environ["FAKE_CUDA_GIB"] = str((torch.cuda.memory_allocated() + 2**15) / 2**30)
        job.run("trainer.device=cuda")

    with pytest.raises(OutOfMemory, match="while loading the actor"):
        gpu(run)
    with pytest.raises(ConfigError, match="needs 2 GPUs, and this machine has 1"):
        gpu(run_job, job, "trainer.n_gpus_per_node=2")
