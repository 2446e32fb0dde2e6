"""Router replay on the pretend GPU."""

import pytest
import torch

from tests.support.fake_cuda.jobs import gpu_pool
from tests.support.fake_cuda.waits import counting_waits
from tests.support.plain import assert_same_gradient
from tests.support.runs import ACTOR
from tests.support.steps import Step, make_groups

R2 = [f"{ACTOR}.router_replay.mode=R2", f"{ACTOR}.ppo_epochs=2", f"{ACTOR}.optim.lr=2e-2"]


def test_no_router_waits_to_record_or_to_replay(gpu, model_folder):
    def waits_of(folder):
        step = Step(folder, "trainer.device=cuda", *R2)  # Its first step includes the kernel's self-check.
        step.actor.whole = lambda tensors: None  # The test's probe would read each weight's gradient.
        with counting_waits() as waits:
            step.learn(make_groups(), 2)
        assert step.metrics["actor/router_overruled"] > 0
        return waits.reads, waits.uploads

    shallow, deep = (gpu(waits_of, model_folder("qwen3_moe", num_hidden_layers=layers)) for layers in (1, 2))
    assert deep == shallow


@pytest.mark.slow
def test_two_gpus_that_share_a_sequence_replay_as_one_cpu(gpu, model_folder):
    folder = model_folder("mixtral")
    settings = [*R2, "trainer.device=cuda", f"{ACTOR}.fsdp_config.dtype=fp32", f"{ACTOR}.ring_attention_size=2"]
    got = gpu(lambda: Step(folder, *settings, pool=gpu_pool(2)).gradients, count=2)
    assert_same_gradient(torch.cat(got["actor"]), Step(folder, *R2).gradient())
