"""The smaller estimators and losses, on numbers worked out from their papers' formulas."""

import math

import pytest
import torch

from hpo.algorithms.covariance import choose_tokens
from hpo.config.worker_schema import ActorConfig, PolicyLossConfig
from hpo.trainer.ppo import core_algos as algos


def advantages(name, scores, groups, lengths=None, **settings):
    mask = torch.arange(3) < torch.tensor(lengths or [1] * len(scores))[:, None]
    rewards = torch.nn.functional.pad(torch.tensor(scores, dtype=torch.float32)[:, None], (0, 2))
    config = type("Settings", (), settings)
    return algos.get_adv_estimator_fn(name)(rewards, mask.long(), list(groups), config=config)[0][:, 0].tolist()


def test_opo_weighs_the_baseline_by_length():
    assert advantages("opo", [1, 0, 5], "aab", lengths=[3, 1, 2]) == [0.25, -0.75, 5]


def test_gpg_makes_up_for_the_groups_that_have_no_gradient():
    # Three of the seven samples are in a group that varies.
    want = [7 / 3 * centred for centred in (1, 0, -1, 0, 0, 0, 0)]
    assert advantages("gpg", [2, 1, 0, 1, 1, 0, 0], "aaabbcc") == pytest.approx(want)


def test_pass_at_k_rewards_only_a_sample_that_is_best_alone():
    scores, groups = [-1, -7, -4, 1, 1, 0, 2], "aaabbbc"
    assert advantages("grpo_passk", scores, groups, norm_adv_by_std_in_grpo=False) == [3, 0, 0, 0, 0, 0, 2]
    assert advantages("grpo_passk", scores, groups) == pytest.approx([1, 0, 0, 0, 0, 0, 2], rel=1e-5)  # A std of 3.


# Two rows, of two tokens and of one. Their ratios are 2, 1 and 1/2, and their advantages 1, 1 and -2.
MASK, ADVANTAGES = torch.tensor([[1, 1], [1, 0]]), torch.tensor([[1.0, 1], [-2, 9]])
LOG_PROB, RATIO = torch.tensor([[-1.0, -2], [-6, -9]]), torch.tensor([[2, 1], [0.5, 9]])
# The means are -3 and 0, so the covariances are 2, 1 and 6.
COVARIANCE = PolicyLossConfig(clip_cov_lb=0.5, clip_cov_ub=1.5, ppo_kl_coef=0.3)
CONFIG = ActorConfig(clip_ratio_low=0.4, clip_ratio_high=0.2, tau_pos=1.0, tau_neg=2.0, policy_loss=COVARIANCE)
GATE = 1 / (1 + math.exp(-1))  # sigmoid(1). The third token has sigmoid(2 (1/2 - 1)), which is 1 less this.
SLOPE = 4 * GATE * (1 - GATE)
WORKED = {
    "gpg": ((1 + 2 - 12) / 3, [-1 / 3, -1 / 3, 2 / 3]),
    "sapo": ((-(4 * GATE + 2) / 2 + 2 * 2 * (1 - GATE)) / 2, [-2 * SLOPE / 4, -1 / 4, 2 * 0.5 * SLOPE / 2]),
    "geo_mean": ((-math.exp(0.2 / 2) + 2 * math.exp(-0.4)) / 2, [0, -math.exp(0.1) / 4, 0]),
    "clip_cov": ((-1.2 - 0 + 2 * 0.6) / 3, [0, 0, 0]),
    "kl_cov": ((-2 - 1 + 1 + 0.3 * math.log(2)) / 3, [-2 / 3, -1 / 3, (1 - 0.3) / 3]),
}


@pytest.mark.parametrize("weight", [None, 0.5])
@pytest.mark.parametrize("name", WORKED)
def test_a_loss_and_its_gradient(name, weight):
    log_prob, weights = LOG_PROB.clone().requires_grad_(), weight and torch.full((2, 2), weight)
    loss_fn = algos.get_policy_loss_fn(name)
    loss, _ = loss_fn(LOG_PROB - RATIO.log(), log_prob, ADVANTAGES, MASK, "token-mean", CONFIG, weights)
    got = torch.cat([loss[None], torch.autograd.grad(loss, log_prob)[0].flatten()]) / (weight or 1)
    assert got.tolist() == pytest.approx([WORKED[name][0], *WORKED[name][1], 0], abs=1e-6)


def test_clip_cov_keeps_the_gradient_of_the_other_tokens():
    log_prob = LOG_PROB.clone().requires_grad_()
    loss, metrics = algos.compute_policy_loss_clip_cov(LOG_PROB, log_prob, ADVANTAGES, MASK, config=CONFIG)
    assert torch.autograd.grad(loss, log_prob)[0].flatten().tolist() == pytest.approx([-1 / 3, 0, 2 / 3, 0])
    assert (loss.item(), metrics["actor/pg_clipfrac"]) == pytest.approx((1 / 3, 1 / 3))


def test_clip_cov_draws_evenly_from_between_its_bounds():
    settings, generator = PolicyLossConfig(clip_cov_lb=0.5), torch.Generator().manual_seed(0)
    draws = sum(choose_tokens("clip_cov", LOG_PROB, ADVANTAGES, MASK, settings, generator).long() for _ in range(200))
    assert draws[0].sum() == 200 and draws[0].min() > 70 and not draws[1].any()


@pytest.mark.parametrize("rounding", [-1e-6, 0, 1e-6])
def test_rounding_does_not_break_a_tie(rounding):
    log_prob, advantages = torch.tensor([[0, -3, -3 + rounding, -4, 0]]), torch.tensor([[1.0, -1, -1, -1, 2]])
    chosen = choose_tokens("kl_cov", log_prob, advantages, torch.ones(1, 5), PolicyLossConfig(kl_cov_ratio=0.8))
    assert chosen.tolist() == [[True, True, False, True, True]]


@pytest.mark.parametrize("name", ["clip_cov", "kl_cov"])
def test_nothing_is_chosen_without_tokens_or_advantages(name):
    assert not choose_tokens(name, LOG_PROB, ADVANTAGES, 0 * MASK, COVARIANCE).any()
    assert not choose_tokens(name, LOG_PROB, 0 * ADVANTAGES, MASK, COVARIANCE).any()
