"""The parts of `hpo check` that only a GPU has, on the pretend one."""

import gc
from dataclasses import replace

import pytest
import torch

from hpo.attention import kernels
from hpo.check import engine_sleep, gradient, ipc
from hpo.check.results import Status
from hpo.config import gpus
from hpo.engines.torch_engine.batcher import Batcher
from hpo.engines.torch_engine.weight_copy import WeightCopy
from tests.support.checks import assert_passes, failures, make_trial, results_of
from tests.support.fake_cuda.jobs import join_cluster
from tests.support.runs import ACTOR, MODEL

SMALL_BUDGET = f"{ACTOR}.ppo_max_token_len_per_gpu=64"
FP32 = f"{ACTOR}.fsdp_config.dtype=fp32"


@pytest.fixture
def on_gpu(gpu, tmp_path, model_folder):
    """Calls a function there with a trial and a `MonkeyPatch`."""

    def call(function, *overrides, **machine):
        def run():
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(engine_sleep, "_SLACK_BYTES", 1024)  # The real one would hide a tiny model.
                function(make_trial(folder, model, "trainer.device=cuda", SMALL_BUDGET, *overrides), patch)

        folder, model = tmp_path, model_folder("qwen2")
        gpu(run, **machine)

    return call


@pytest.mark.parametrize(("card", "kernel"), [("H100", "torch's FlashAttention"), ("T4", "matrix products")])
def test_every_check_passes(on_gpu, card, kernel):
    def run(trial, _):
        results = assert_passes(trial, "driver", "attention", "gradient", "fsdp", "engine", "checkpoint", "memory")
        assert card in results["driver"].text and results["attention"].text.startswith(kernel)
        assert "over nccl" in results["fsdp"].text and results["engine's sleep"].status is Status.OK

    on_gpu(run, card=card)


def test_an_old_driver_fails_and_says_which_one_is_needed(on_gpu):
    def run(trial, patch):
        old = replace(gpus.find_driver(), cuda=(12, 4))
        patch.setattr(gpus, "find_driver", lambda: old)
        (result,) = results_of(trial, "driver")
        assert result.status is Status.FAILED and "Update the driver to 580" in result.text

    on_gpu(run)


def test_a_kernel_that_is_wrong_only_on_long_rows_fails_the_attention(on_gpu):
    def run(trial, patch):
        sound = kernels._reach
        patch.setattr(kernels, "_reach", lambda call: sound(replace(call, window=call.window or 400 * call.causal)))
        assert failures(trial, "attention") == {"attention"}

    on_gpu(run, "data.max_prompt_length=512")


def test_an_engine_that_keeps_its_weights_fails_its_sleep(on_gpu):
    def run(trial, patch):
        patch.setattr(WeightCopy, "release", lambda self: None)
        assert failures(trial, "engine") == {"engine's sleep"}

    on_gpu(run)


def test_an_engine_that_keeps_its_cache_fails_its_sleep(on_gpu):
    def run(trial, patch):
        assert_passes(trial, "engine")
        forget = Batcher.forget_cache
        patch.setattr(Batcher, "forget_cache", lambda self, free_memory=False: forget(self))
        assert failures(trial, "engine") == {"engine's sleep"}

    on_gpu(run, f"{MODEL}.lora_rank=2")  # It then decodes from the actor's own weights.


@pytest.mark.parametrize(
    ("workers", "status", "words"), [(1, Status.FAILED, "lora_rank"), (2, Status.SKIPPED, "too large")]
)
def test_a_model_that_one_gpu_cannot_hold_fails_only_a_job_of_one_worker(on_gpu, workers, status, words):
    def run(trial, patch):
        gc.collect()
        patch.setenv("FAKE_CUDA_GIB", str((torch.cuda.memory_allocated() + 2**15) / 2**30))
        (result,) = results_of(trial, "gradient")
        assert result.status is status and words in result.text

    on_gpu(run, count=workers)


def test_the_gradient_check_holds_one_model_at_a_time(on_gpu):
    def run(trial, patch):
        def measuring(*arguments, **options):
            in_use.append(torch.cuda.memory_allocated())
            return plain(*arguments, **options)

        gc.collect()
        in_use, plain = [torch.cuda.memory_allocated()], gradient._row_by_row
        patch.setattr(gradient, "_row_by_row", measuring)
        assert_passes(trial, "gradient")
        assert in_use == in_use[:1] * 3

    on_gpu(run)


@pytest.mark.slow
def test_weights_reach_a_child_process_and_other_weights_fail(on_gpu):
    def run(trial, patch):
        assert_passes(trial, "ipc")
        patch.setattr(ipc, "shareable", lambda weights: {name: each * 2 for name, each in weights.items()})
        assert failures(trial, "ipc") == {"ipc"}

    on_gpu(run)


@pytest.mark.slow
def test_two_gpus_pass_and_a_head_without_one_sends_its_checks_to_a_worker(gpu, on_gpu):
    def run(trial, patch):
        assert trial.alone().layout.launcher == "ray"
        assert_passes(trial, "ranks")

    gpu(join_cluster)
    on_gpu(run, "trainer.n_gpus_per_node=2", "ray_kwargs.ray_init={address: auto}", FP32, count=0)
