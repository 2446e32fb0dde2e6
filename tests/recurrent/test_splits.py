"""A hybrid's sequences can be split by Ulysses alone, and the plan says so before anything is loaded."""

import pytest

from hpo.plan.layout import resolve_layout
from hpo.plan.preflight import obstacles
from tests.support.runs import ACTOR, MODEL, quick_config

ULYSSES, RING = f"{ACTOR}.ulysses_sequence_parallel_size=2", f"{ACTOR}.ring_attention_size=2"
ODD_HEADS = f"{MODEL}.override_config={{linear_num_key_heads: 1, linear_num_value_heads: 3}}"


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("qwen3_5_text", [RING], "ring attention cannot carry the recurrent state of a qwen3_5_text model"),
        ("lfm2", [RING], "ring attention cannot carry the convolutions of a lfm2 model"),
        ("qwen3_5_text", [ULYSSES, ODD_HEADS], "2 ranks cannot divide the 3 value heads"),
        ("qwen3_5_text", [ULYSSES], None),
        ("lfm2", [ULYSSES], None),
    ],
)
def test_the_plan_refuses_a_split_that_a_hybrid_cannot_take(model_folder, name, settings, message):
    two_workers = ["trainer.device=cpu", "trainer.n_gpus_per_node=2", "algorithm.adv_estimator=grpo"]
    config = quick_config([f"{MODEL}.path={model_folder(name)}", *two_workers, *settings])
    problems = set(obstacles(config, resolve_layout(config))) - {"data.train_files is not set."}
    assert [message in problem for problem in problems] == [True] * bool(message)
