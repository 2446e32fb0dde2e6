"""Hybrid models on the pretend GPU, with flash-linear-attention's stand-in and without it."""

import pytest
import torch

from tests.support import fake_fla
from tests.support.fake_cuda.waits import counting_waits
from tests.support.plain import relative_error
from tests.support.steps import ALL_TERMS, GAE, Step, make_groups

ON_GPU = ["trainer.device=cuda", "trainer.n_gpus_per_node=1"]
# The default KL is clamped, so its gradient jumps when rounding carries one token across the limit.
TERMS = [GAE, *ALL_TERMS, "actor_rollout_ref.actor.kl_loss_type=mse"]


@pytest.mark.parametrize(("model", "has_fla"), [("qwen3_5_text", True), ("qwen3_next", False), ("lfm2", False)])
def test_a_step_in_bf16_is_close_to_one_on_the_cpu(gpu, model_folder, model, has_fla):
    def run(folder):
        types = []

        def kernel(**arguments):
            types.append(tuple(arguments[name].dtype for name in ("q", "k", "v", "beta", "g")))
            return fake_fla.chunk_gated_delta_rule(**arguments)

        with fake_fla.installed(kernel if has_fla else None):
            return Step(folder, *ON_GPU, *TERMS).gradients, types[1:]  # The first call is the self-check.

    got, types = gpu(run, model_folder(model))
    for role, want in Step(model_folder(model), *TERMS).gradients.items():
        assert 1e-4 < relative_error(torch.cat(got[role]), torch.cat(want)) < 0.1
    assert set(types) == ({(*[torch.bfloat16] * 4, torch.float32)} if has_fla else set())


@pytest.mark.parametrize(("model", "has_fla"), [("qwen3_5_text", True), ("qwen3_5_text", False), ("lfm2", False)])
def test_no_recurrent_layer_waits(gpu, model_folder, model, has_fla):
    def waits_of(folder):
        with fake_fla.installed(fake_fla.chunk_gated_delta_rule if has_fla else None):
            step = Step(folder, *ON_GPU)  # This first step includes the kernels' self-checks.
            with counting_waits() as waits:
                step.learn(make_groups(), 2)
        return [*waits.reads, *waits.uploads]

    lines = gpu(waits_of, model_folder(model))
    assert lines and not [line for line in lines if line.startswith("hpo.recurrent")]
