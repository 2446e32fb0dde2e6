"""The views that spare an estimator from padding, against verl's padded one."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from hpo.algorithms.advantages import AdvantageEstimator
from hpo.batch.building import build_batch
from hpo.batch.groups import Group
from hpo.protocol import object_column
from hpo.trainer.learn import advantages
from hpo.trainer.learn.correction import correct
from tests.support import scripted
from tests.support.runs import ROLLOUT, quick_config

CASES = [[f"algorithm.adv_estimator={name}"] for name in [*AdvantageEstimator, "ragen_grpo", "ragen_grpo_by_length"]]
CASES.append(["algorithm.adv_estimator=gae", "algorithm.bi_level_gae=true"])


def uneven_batch():
    """One long episode among short ones. Some have an observation, and some a second row."""
    draw, groups = np.random.default_rng(0), []
    for uid in "abcdef":
        samples = []
        for number in range(4):
            said = [5] * (400 if (uid, number) == ("a", 0) else draw.integers(1, 6))
            later = [[], [([1, *said, 6, 6], [7, 8])], [([2], [7, 8, 9])]][number % 3]
            samples.append(scripted.sample(uid, [([1], said), *later], score=0))
            samples[-1].token_scores += samples[-1].trajectory.sampled * draw.normal(size=len(samples[-1].token_scores))
        groups.append(Group(uid, samples, scripted.sample(uid, [([1], [2])], score=draw.random())))
    columns = (batch := build_batch(groups)).non_tensor_batch
    for name in ("values", "old_log_probs", "ref_log_prob", "sum_pi_squared"):
        columns[name] = object_column(draw.random(len(row), dtype=np.float32) for row in columns["response_ids"])
    columns["reward/part"] = draw.random(24)[columns["episode"]]
    return batch


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[-1])
def test_advantages_equal_the_padded_views_and_take_no_more_room_than_the_tokens(case, monkeypatch):
    reads = "algorithm.gdpo_reward_keys=[part]" if case[0].endswith("gdpo") else "algorithm.use_kl_in_reward=true"
    config = quick_config([*case, f"{ROLLOUT}.n=4", reads, "algorithm.gamma=0.9"])
    fast, plain = uneven_batch(), uneven_batch()
    with LargestTensor() as unpadded:
        advantages.Advantages(config).add_to(fast)
    monkeypatch.setattr(advantages, "view_for", lambda _, episodes: advantages.Padded(episodes))
    with LargestTensor() as padded:
        advantages.Advantages(config).add_to(plain)
    for name in ("advantages", "returns"):
        ours, theirs = (np.concatenate(list(batch.non_tensor_batch[name])) for batch in (fast, plain))
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5)
        assert ours.dtype == np.float32 and ours.any()
    # gdpo's tensors have one number for each episode, and the token baseline gives observations their places.
    sizes = {"gdpo": 24, "optimal_token_baseline": len(ours) + sum(fast.observed_before)}
    assert (unpadded.size, padded.size) == (sizes.get(config.algorithm.adv_estimator, len(ours)), 24 * 400)


def test_rollout_correction_takes_no_more_room_than_the_tokens():
    keys = [
        "rollout_is=sequence",
        "rollout_is_batch_normalize=true",
        "rollout_rs=seq_mean_k3",
        "rollout_rs_threshold=2",
    ]
    config, batch = quick_config([f"algorithm.rollout_correction.{key}" for key in keys]), uneven_batch()
    with LargestTensor() as largest:
        correct(batch, config.algorithm.rollout_correction)
    assert largest.size == sum(map(len, batch.non_tensor_batch["rollout_is_weights"]))
