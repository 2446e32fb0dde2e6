"""GDPO, the token baselines, DPPO, DRO, the + estimators, token-sum and PF-PPO, on values that are worked by hand."""

import math

import numpy as np
import pytest
import torch

from hpo.config.schema import AlgorithmConfig, PFPPOConfig
from hpo.config.worker_schema import ActorConfig, PolicyLossConfig
from hpo.errors import ConfigError
from hpo.trainer.learn.resampling import resampling_weights
from hpo.trainer.ppo import core_algos
from tests.support.runs import ACTOR, quick_config


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def assert_close(got, want):
    torch.testing.assert_close(got.double(), tensor(want), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(("divides", "lead"), [(True, 1), (False, -7)])
def test_gdpo_normalises_each_reward_apart(divides, lead):
    """Sample 0 wins the first reward by 1, with a weight of 3, and loses the second by 10."""
    config = AlgorithmConfig(gdpo_reward_weights=[3, 1], norm_adv_by_std_in_grpo=divides)
    mask, parts = torch.tensor([[1, 1, 1], [1, 0, 0]]), tensor([[1, 0], [0, 10]])
    advantages, _ = core_algos.get_adv_estimator_fn("gdpo")(torch.zeros(2, 3), mask, ["a", "a"], parts, config=config)
    # The tokens (x, x, x, -x) have the mean x / 2 and the deviation |x|.
    sign = math.copysign(1, lead)
    assert_close(advantages, [[0.5 * sign] * 3, [-1.5 * sign, 0, 0]])


def token_baseline(name, mask, rewards, index="aab", **more):
    chances = tensor([[0.5] * 4, [0.25] * 4, [0.5] * 4])
    squares = tensor([[0.5] * 4, [0.5] * 4, [0.5] * 4])  # So a token's energy is 0.5, and in the second row 1.
    estimator = core_algos.get_adv_estimator_fn(name)
    return estimator(tensor(rewards), torch.tensor(mask), list(index), chances.log(), squares, **more)


@pytest.mark.parametrize("name", ["optimal_token_baseline", "tir_optimal_token_baseline"])
def test_the_token_baseline_weighs_rewards_by_the_energy_so_far(name):
    mask, rewards = [[1, 1, 1, 0], [1, 1, 0, 0], [1, 0, 0, 0]], [[0, 0, 3, 0], [1, 0, 0, 0], [5, 0, 0, 0]]
    advantages, returns = token_baseline(name, mask, rewards)
    # (3 * 0.5 + 1 * 1) / 1.5, then (3 * 1 + 0 * 2) / 3, and then the first row is alone.
    assert_close(advantages, [[3 - 5 / 3, 2, 3, 0], [1 - 5 / 3, -1, 0, 0], [5, 0, 0, 0]])
    assert_close(returns, [[3, 3, 3, 0], [1, 0, 0, 0], [5, 0, 0, 0]])
    weighted, _ = token_baseline(name, mask, rewards, rollout_is_weights=tensor([[2], [1], [1]]))
    assert_close(weighted[0], [3 - 7 / 3, 1, 3, 0])


def test_only_the_tir_baseline_skips_observations():
    mask, rewards = [[1, 0, 0, 1], [1, 1, 0, 0], [1, 0, 0, 0]], [[0, 0, 0, 3], [0, 0, 0, 0], [0, 0, 0, 0]]
    assert_close(token_baseline("tir_optimal_token_baseline", mask, rewards)[0][:2], [[2, 0, 0, 2], [-1, -1, 0, 0]])
    assert_close(token_baseline("optimal_token_baseline", mask, rewards)[0][:2], [[2, 0, 0, 3], [-1, 0, 0, 0]])


def loss_and_gradient(name, old, new, advantages, config, **more):
    log_prob = tensor([new]).log().requires_grad_()
    arguments = (tensor([old]).log(), log_prob, tensor([advantages]), torch.ones(1, len(old)), "token-sum", config)
    loss, metrics = core_algos.get_policy_loss_fn(name)(*arguments, **more)
    loss.backward()
    return loss.item(), log_prob.grad[0], metrics


@pytest.mark.parametrize(
    ("name", "low", "high", "kept"),
    [
        # The chances move by 0.3, 0.3, -0.3, -0.3, 0.09 and -0.15.
        ("dppo_tv", 0.1, 0.2, [0, 1, 1, 0, 1, 0]),
        ("dppo_tv", 0.2, 0.35, [1, 1, 1, 0, 1, 1]),
        # The KLs are 0.223 four times, 0.071 and 0.047.
        ("dppo_kl", 0.05, 0.06, [0, 1, 1, 0, 0, 1]),
        ("dppo_kl", 0.04, 0.3, [1, 1, 1, 0, 1, 0]),
    ],
)
def test_dppo_holds_back_a_token_that_has_moved_far_with_its_advantage(name, low, high, kept):
    old, new, advantages = [0.5, 0.5, 0.5, 0.5, 0.01, 0.5], [0.8, 0.8, 0.2, 0.2, 0.1, 0.35], [1, -1, 1, -1, 2, -1]
    config = ActorConfig(clip_ratio_low=low, clip_ratio_high=high)
    loss, gradient, metrics = loss_and_gradient(name, old, new, advantages, config)
    want = np.array([-1.6, 1.6, -0.4, 0.4, -2 * 3, 0.7]) * kept  # The ratio of 10 is capped at 3.
    assert_close(gradient, want)
    assert (loss, metrics["actor/pg_clipfrac"]) == pytest.approx((want @ np.log(new), 1 - np.mean(kept)))


def test_dro_penalises_the_squared_log_ratio_and_takes_rollout_weights():
    config, weights = ActorConfig(policy_loss=PolicyLossConfig(dro_beta=0.5)), tensor([[1, 2]])
    loss, gradient, _ = loss_and_gradient("dro", [0.25, 0.5], [0.5, 0.25], [2, 0], config, rollout_is_weights=weights)
    assert loss == pytest.approx(2 * math.log(2) + 0.75 * math.log(2) ** 2)
    assert_close(gradient, [-2 + 0.5 * math.log(2), -math.log(2)])


@pytest.mark.parametrize(("name", "value"), [("k1+", 0.5), ("k3+", 0.106531), ("low_var_kl+", 0.106531)])
def test_a_plus_keeps_the_value_and_takes_the_gradient_of_k2(name, value):
    log_prob = tensor([-1.0]).requires_grad_()
    (kl := core_algos.kl_penalty(log_prob, tensor([-1.5]), name)).backward()
    assert (kl.item(), log_prob.grad.item()) == pytest.approx((value, 0.5), abs=1e-6)


def test_token_sum_has_no_divisor():
    assert core_algos.agg_loss(tensor([[1, 2], [4, 8]]), torch.tensor([[1, 1], [1, 0]]), "token-sum") == 7


@pytest.mark.parametrize(
    ("method", "scores", "want"),
    [
        ("pow", [-2, 0, 1, 1], [4, 0, 1, 1]),
        ("pow", [0, 0], [1, 1]),
        ("max_min", [-2, 0, 1, 1], [1, 0, 1, 1]),
        ("max_random", [-2, 0, 1, 1], [1, 1, 4, 4]),
    ],
)
def test_pf_ppos_weights(method, scores, want):
    assert resampling_weights(np.array(scores, float), PFPPOConfig(method)) == pytest.approx(np.divide(want, sum(want)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ([f"{ACTOR}.policy_loss.loss_mode=dro"], "dro_beta"),
        (["algorithm.adv_estimator=gdpo"], "needs algorithm.gdpo_reward_keys"),
        (
            ["algorithm.adv_estimator=gdpo", "algorithm.gdpo_reward_keys=[a]", "algorithm.gdpo_reward_weights=[1,2]"],
            "2 weights",
        ),
        (
            ["algorithm.adv_estimator=gdpo", "algorithm.gdpo_reward_keys=[a]", "algorithm.use_kl_in_reward=true"],
            "no KL",
        ),
    ],
)
def test_a_missing_or_idle_setting_is_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        quick_config(settings)
