"""verl's names, at verl's paths."""

import importlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hpo.utils import torch_functional
from hpo.utils.metric import Metric, reduce_metrics
from hpo.utils.reward_score import default_compute_score, geo3k, gsm8k, math, math_dapo, math_verify, prime_math
from hpo.utils.reward_score import search_r1_like_qa_em as search

from hpo import DataProto, protocol
from hpo.errors import ConfigError
from hpo.plugins import import_source
from hpo.tools.functions import is_marked
from hpo.trainer.ppo import core_algos


@pytest.mark.parametrize(
    "line",
    [
        "from hpo.workers.reward_manager import DAPORewardManager, NaiveRewardManager, register",
        "from hpo.workers.reward_manager.registry import REWARD_MANAGER_REGISTRY, get_reward_manager_cls, register",
        "from hpo.workers.reward_manager.abstract import AbstractRewardManager, RawRewardFn",
        "from hpo.workers.reward_manager.naive import NaiveRewardManager",
        "from hpo.workers.reward_manager.batch import BatchRewardManager",
        "from hpo.workers.reward_manager.dapo import DAPORewardManager",
        "from hpo.experimental.reward_loop.reward_manager.base import RewardManagerBase",
        "from hpo.trainer.config.algorithm import AlgoConfig",
        "from hpo.workers.config import ActorConfig, FSDPActorConfig",
        "from hpo.utils.rollout_trace import rollout_trace_op",
        "from hpo.utils.reward_score.math_batch import compute_score_batched",
        "from hpo.utils.reward_score import _default_compute_score",
        "from hpo.trainer.ppo.core_algos import ADV_ESTIMATOR_REGISTRY, compute_rloo_vectorized_outcome_advantage",
    ],
)
def test_a_plug_ins_import_finds_its_names(line):
    exec(line, names := {})
    assert all(names[name] is not None for name in line.partition(" import ")[2].split(", "))


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("import verl.protocol", "Change verl to hpo"),
        ("from hpo.utils import hdfs_io", "use shutil"),
        ("from hpo.utils.reward_score import prime_code", "a sandbox"),
        ("from hpo.trainer.ppo.ray_trainer import RayPPOTrainer", "a registered estimator"),
        ("from hpo.utils.torch_functional import allgather_dict_tensors", "use torch itself"),
        ("import hpo.utils.ulysses", "a copy of it in your own file"),
    ],
)
def test_an_import_that_hpo_lacks_says_what_to_use(line, advice, tmp_path):
    (tmp_path / "plugin.py").write_text(line)
    with pytest.raises(ConfigError, match=advice):
        import_source(str(tmp_path / "plugin.py"))


@pytest.mark.parametrize(
    ("score", "wanted"),
    [
        (lambda: gsm8k.compute_score("#### 1,200", "1200"), 1),
        (lambda: gsm8k.compute_score("#### 7", "8", format_score=0.1), 0.1),
        (lambda: gsm8k.compute_score("8", "8", format_score=0.1), 0),
        (lambda: gsm8k.compute_score("So 3, then 8 .", "8", "flexible", score=2), 2),
        (lambda: math.compute_score(r"\boxed{\dfrac12}", r"\frac{1}{2}"), 1),
        (lambda: math.remove_boxed(math.last_boxed_only_string(r"\boxed{1} \boxed{{2}}")), "{2}"),
        (lambda: math_dapo.compute_score("Answer: 5", "5"), {"score": 1, "acc": True, "pred": "5"}),
        (lambda: math_dapo.verify("Answer: 5", "5", strict_box_verify=True), (False, None)),
        (lambda: math_verify.compute_score(r"\boxed{0.5}", "1/2", timeout_score=0), 1),
        (lambda: prime_math.compute_score(r"\boxed{0.5}", "1/2"), (True, True, "0.5")),
        (lambda: geo3k.compute_score(r"<think></think>\boxed{3}", "4", format_score=0.25), 0.25),
        (lambda: search.compute_score("<answer>No</answer>", {"target": ["Yes"]}, format_score=0.2), 0.2),
        (lambda: search.compute_score_subem("<answer>in the Nile!</answer>", {"target": ["Nile"]}), 1),
        (lambda: default_compute_score("searchR1_nq", "<answer>The Nile.</answer>", {"target": ["a", "nile"]}), 1),
        (lambda: default_compute_score("searchR1_nq", "<answer>x</answer>" * 11, {"target": "x"}), 0.25),
    ],
)
def test_the_scorers_have_verls_values(score, wanted):
    assert score() == wanted


def test_the_tensor_helpers_have_verls_values():
    values, mask = torch.tensor([[1.0, 3.0, 9.0]]), torch.tensor([[1, 1, 0]])
    assert torch_functional.masked_var(values, mask, unbiased=False) == 1
    assert torch_functional.masked_whiten(values, mask, False)[0, :2].tolist() == pytest.approx([1.2929, 2.7071], 1e-4)
    assert torch_functional.get_response_mask(torch.tensor([[5, 2, 7, 2]]), [2]).tolist() == [[1, 1, 0, 0]]
    assert torch_functional.pad_2d_list_to_length([[1], [2, 3]], 0, 3).tolist() == [[1, 0, 0], [2, 3, 0]]
    logits = torch.tensor([[0.25, 0.75]]).log()
    assert torch_functional.logprobs_from_logits(logits, torch.tensor([1])).exp() == pytest.approx(0.75)
    assert torch_functional.entropy_from_logits(logits) == pytest.approx(0.56234, 1e-4)
    reduced = reduce_metrics({"loss": [1, 3], "max_gap": [1, 3], "own": Metric("sum", 4)})
    assert reduced == {"loss": 2, "max_gap": 3, "own": 4}


@pytest.mark.parametrize("mode", ["token-mean", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"])
def test_with_verls_global_sizes_the_ranks_mean_is_the_whole_batchs_loss(mode):
    losses, mask = torch.arange(12.0).view(4, 3), torch.ones(4, 3).tril()
    sizes = {"dp_size": 2, "batch_num_tokens": mask.sum(), "global_batch_size": 4, "loss_scale_factor": 3}
    by_rank = [core_algos.agg_loss(*part, mode, **sizes) for part in zip(losses.chunk(2), mask.chunk(2), strict=True)]
    assert sum(by_rank) / 2 == pytest.approx(core_algos.agg_loss(losses, mask, mode))
    value_loss, _ = core_algos.compute_value_loss(losses.sqrt(), 0 * mask, losses.sqrt(), mask, 1, mode, **sizes)
    assert value_loss == pytest.approx(core_algos.agg_loss(losses, mask, mode))
    with pytest.raises(ValueError, match="dp_size above 1"):
        core_algos.agg_loss(losses, mask, mode, dp_size=2)


def test_the_older_form_of_ppos_loss():
    old, ones = torch.zeros(1, 2), torch.ones(1, 2)
    loss, clipped, kl, _ = core_algos.compute_policy_loss(old, torch.tensor([[0.0, 1.0]]), ones, ones, cliprange=0.2)
    assert [float(loss), float(clipped), float(kl)] == pytest.approx([-1.1, 0.5, -0.5])


def test_the_rest_of_data_proto():
    data = DataProto.from_dict({"x": torch.arange(4)}, {"y": [[1], [2], [3], {"a": 4}]}, {"z": [1]}, auto_padding=True)
    assert [len(part) for part in data.chunk(3)] == [2, 1, 1]
    assert data.sample_level_repeat(torch.tensor([2, 0, 1, 0])).batch["x"].tolist() == [0, 0, 2]
    folded = protocol.fold_batch_dim(data, 2)
    assert folded.batch["x"].tolist() == [[0, 1], [2, 3]]
    for back in (DataProto.from_tensordict(data.to_tensordict()), protocol.unfold_batch_dim(folded)):
        assert back.batch["x"].tolist() == [0, 1, 2, 3] and back.meta_info == data.meta_info
        assert back.non_tensor_batch["y"].tolist() == [[1], [2], [3], {"a": 4}]
    halves = DataProto.from_dict({"h": torch.arange(4).bfloat16()}).batch
    united = protocol.union_tensor_dict(data.batch, halves)
    assert (
        protocol.deserialize_tensordict(protocol.serialize_tensordict(united)) == united
    ).all() and "h" in data.batch
    with pytest.raises(ValueError, match="a"):
        protocol.union_numpy_dict({"a": np.zeros(2)}, {"a": np.ones(2)})
    assert importlib.import_module("hpo.workers.reward_manager.registry").REWARD_MANAGER_REGISTRY["naive"]


def test_math_verify_works_off_the_main_thread():
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(math_verify.compute_score, r"\boxed{0.5}", "1/2").result() == 1


def test_function_tool_is_a_decorator_even_after_verls_module_of_that_name_is_imported():
    importlib.import_module("hpo.tools.function_tool")
    assert is_marked(importlib.import_module("hpo.tools").function_tool(lambda: None))
