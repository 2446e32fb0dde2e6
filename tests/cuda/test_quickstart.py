"""The job that a new user runs first, with the real model, through the branches that a GPU takes."""

import pytest
import torch

from hpo.trainer.main_ppo import main
from tests.support.fake_cuda import attention
from tests.support.runs import ACTOR, read_jsonl

LAYERS = 30  # Of SmolLM2-135M.


@pytest.mark.slow
def test_the_quickstart_takes_steps_in_bf16_with_the_fused_kernel_and_a_shared_prefix(gpu, tmp_path, capsys):
    def run():
        attention.calls.clear()
        sizes = ["trainer.total_training_steps=2", "data.train_batch_size=1", "data.max_response_length=6"]
        settings = [f"trainer.default_local_dir={tmp_path}", "data.val_files=[]"]
        settings += [f"{ACTOR}.entropy_coeff=0.001"]  # So that a group is trained even if its rewards are all equal.
        main(["--config-name", "quickstart", *sizes, *settings])
        return dict(attention.calls)

    calls = gpu(run)
    plan, rows = capsys.readouterr().out, read_jsonl(tmp_path / "metrics.jsonl")
    print(plan, rows, calls)
    assert "1 worker on cuda" in plan and "arithmetic in bfloat16" in plan and len(rows) == 2
    assert calls.keys() == {("forward", torch.bfloat16), ("backward", torch.bfloat16)}
    assert calls["backward", torch.bfloat16] >= 2 * LAYERS
    for row in rows:
        of_responses = row["perf/tokens_computed"] - row["prompt_length/mean"]  # Some of them begin alike.
        assert row["response_length/max"] < of_responses <= 8 * row["response_length/mean"]
        assert row["actor/grad_norm"] > 0 and 1e-4 < row["rollout/logprob_diff_mean"] < 0.05
