"""The vectorised maths against the formulas, written out one number at a time."""

import math
from statistics import fmean, stdev, variance
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hpo.trainer.ppo import core_algos as algos

MODES = ["token-mean", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"]
CONFIG = SimpleNamespace(
    gamma=0.97,
    norm_adv_by_std_in_grpo=True,
    clip_ratio=0.2,
    clip_ratio_low=None,
    clip_ratio_high=0.28,
    clip_ratio_c=3.0,
)
GROUPS = list("babcbaab")
seeds = st.integers(0, 10_000)


def draw(seed, tensors):
    """A mask with gaps, then random tensors of its shape."""
    generator = torch.Generator().manual_seed(seed)
    mask = (torch.rand(8, 11, generator=generator) < 0.6).double()
    mask[:, 0] = 1
    return mask, *torch.randn(tensors, 8, 11, dtype=torch.float64, generator=generator)


def whiten(values, mask):
    kept = values[mask.bool()].tolist()
    return (values - fmean(kept)) / math.sqrt(variance(kept) + 1e-8) * mask


def by_group(formula, rewards, mask):
    scores, lengths = rewards.sum(-1).tolist(), mask.sum(-1).tolist()
    rows = []
    for name, score in zip(GROUPS, scores, strict=True):
        members = [row for row in range(8) if GROUPS[row] == name]
        rows.append(formula(score, [scores[row] for row in members], [lengths[row] for row in members]))
    return torch.tensor(rows, dtype=torch.float64)[:, None] * mask


def centred(score, scores, lengths):
    return score - fmean(scores) if len(scores) > 1 else score


@given(seed=seeds)
def test_group_estimators(seed):
    mask, rewards = draw(seed, 1)
    rewards = rewards * mask
    formulas = {
        "grpo": lambda r, all_, _: centred(r, all_, _) / ((stdev(all_) if len(all_) > 1 else 1) + 1e-6),
        "rloo": lambda r, all_, _: r - (sum(all_) - r) / max(len(all_) - 1, 1),
        "opo": lambda r, all_, lengths: r - fmean(all_, lengths) if len(all_) > 1 else r,
    }
    wanted = {name: by_group(formula, rewards, mask) for name, formula in formulas.items()}
    wanted["reinforce_plus_plus_baseline"] = whiten(by_group(centred, rewards, mask), mask)
    arguments = {"token_level_rewards": rewards, "response_mask": mask, "index": GROUPS}
    for name, want in wanted.items():
        torch.testing.assert_close(algos.get_adv_estimator_fn(name)(**arguments, config=CONFIG)[0], want)
    dr_grpo = algos.compute_grpo_outcome_advantage(**arguments, config=SimpleNamespace(norm_adv_by_std_in_grpo=False))
    torch.testing.assert_close(dr_grpo[0], by_group(centred, rewards, mask))


@given(seed=seeds)
def test_estimators_that_look_ahead(seed):
    mask, rewards, values, baselines = draw(seed, 3)
    rewards = rewards * mask
    gae, discounted, to_go = torch.zeros(3, *mask.shape, dtype=torch.float64)
    for row in range(8):
        next_value = advantage = running = total = 0
        for t in reversed(mask[row].nonzero()[:, 0].tolist()):
            advantage = gae[row, t] = rewards[row, t] + 0.97 * next_value - values[row, t] + 0.97 * 0.9 * advantage
            running = discounted[row, t] = rewards[row, t] + 0.97 * running
            total = to_go[row, t] = rewards[row, t] + total
            next_value = values[row, t]
    got = algos.compute_gae_advantage_return(rewards, values, mask, 0.97, 0.9)
    torch.testing.assert_close(got, (whiten(gae, mask), (gae + values) * mask))
    got = algos.compute_reinforce_plus_plus_outcome_advantage(rewards, mask, CONFIG)
    torch.testing.assert_close(got, (whiten(discounted, mask), discounted))
    got = algos.compute_remax_outcome_advantage(rewards, baselines[:, 0], mask)
    torch.testing.assert_close(got, ((to_go - baselines[:, :1]) * mask, to_go))


@pytest.mark.parametrize("name", ["grpo", "grpo_passk", "gpg", "rloo", "opo", "reinforce_plus_plus_baseline"])
@pytest.mark.parametrize("reward", [0.35, 1000.1])
@pytest.mark.parametrize("size", [3, 8])
def test_equal_rewards_have_an_advantage_of_exactly_zero(name, reward, size):
    rewards, mask = torch.zeros(size, 8), torch.ones(size, 8).tril()
    rewards[:, 0] = reward
    assert not algos.get_adv_estimator_fn(name)(rewards, mask, ["a"] * size)[0].any()


def test_nearly_equal_rewards_match_float64():
    rewards = torch.tensor([0.35] * 7 + [0])[:, None]
    exact = rewards.double()
    got = algos.compute_grpo_outcome_advantage(rewards, torch.ones(8, 1), ["a"] * 8)[0]
    assert got.equal(((exact - exact.mean()) / (exact.std() + 1e-6)).float())


def token_loss(name, log_ratio, row_log_ratio, advantage, log_prob):
    """The loss of one token, and its derivative by the log-prob."""
    ratio = math.exp(row_log_ratio if name == "gspo" else log_ratio)
    clipped = min(max(ratio, 0.8), 1.28)
    if name == "cispo":
        return -clipped * advantage * log_prob, -clipped * advantage
    if name == "vanilla" and advantage < 0 and ratio > 3:
        return -advantage * 3, 0
    return (-advantage * clipped, 0) if -advantage * clipped > -advantage * ratio else (-advantage * ratio,) * 2


def weights_by_hand(mask, mode):
    lengths = mask.sum(-1, keepdim=True)
    return mask / [mask.sum(), 8, 8 * lengths, 8 * 11][MODES.index(mode)]


@pytest.mark.parametrize("name", ["vanilla", "gspo", "cispo"])
@given(seed=seeds, mode=st.sampled_from(MODES))
def test_policy_losses_and_their_gradients(name, seed, mode):
    mask, log_prob, old, advantages, importance = draw(seed, 4)
    gaps = log_prob - old
    row_gaps = ((gaps * mask).sum(-1, keepdim=True) / mask.sum(-1, keepdim=True)).expand_as(gaps)
    tokens = zip(*(each.flatten().tolist() for each in (gaps, row_gaps, advantages, log_prob)), strict=True)
    losses, slopes = torch.tensor([token_loss(name, *token) for token in tokens], dtype=torch.float64).T.view(2, 8, 11)
    weights = weights_by_hand(mask, mode) * importance.abs()
    log_prob = log_prob.clone().requires_grad_()
    loss, metrics = algos.get_policy_loss_fn(name)(old, log_prob, advantages, mask, mode, CONFIG, importance.abs())
    torch.testing.assert_close(loss, (losses * weights).sum())
    torch.testing.assert_close(torch.autograd.grad(loss, log_prob)[0], slopes * weights)
    assert metrics["actor/ppo_kl"] == pytest.approx(-gaps[mask.bool()].mean().item())


def test_clip_fractions_count_each_kind_of_clip():
    log_prob, advantages = torch.tensor([[1.0, 2.0, 0.5, 4.0]]).log(), torch.tensor([[1.0, 1, -1, -1]])
    _, metrics = algos.compute_policy_loss_vanilla(
        torch.zeros(1, 4), log_prob, advantages, torch.ones(1, 4), config=CONFIG
    )
    assert (metrics["actor/pg_clipfrac"], metrics["actor/pg_clipfrac_lower"]) == (0.5, 0.25)


def test_the_value_loss_gives_no_credit_beyond_the_clip():
    predicted, returns, old = torch.tensor([[[2.0, 0.2, -2.0]], [[2.0, 1.0, 1.0]], [[0.0, 0.0, 0.0]]])
    loss, clipped = algos.compute_value_loss(predicted, returns, old, torch.ones(1, 3), 0.5)
    assert (loss.item(), clipped.item()) == pytest.approx((0.5 * (1.5**2 + 0.8**2 + 3**2) / 3, 1 / 3))


@pytest.mark.parametrize(
    ("names", "want"),
    [
        (("kl", "k1"), [-0.5, 0, 30]),
        (("abs",), [0.5, 0, 30]),
        (("mse", "k2"), [0.125, 0, 450]),
        (("low_var_kl", "k3"), [math.exp(0.5) - 1.5, 0, 10]),
    ],
)
def test_kl_estimators(names, want):
    for name in names:
        assert algos.kl_penalty(torch.tensor([-1.5, -1, 29]), -torch.ones(3), name).tolist() == pytest.approx(want)


@pytest.mark.parametrize(
    ("kind", "kl", "factor"), [("fixed", 9, 1), ("adaptive", 9, 1.1), ("adaptive", 0, 0.9), ("adaptive", 0.11, 1.05)]
)
def test_kl_controllers(kind, kl, factor):
    controller = algos.get_kl_controller(SimpleNamespace(type=kind, kl_coef=0.2, target_kl=0.1, horizon=100))
    controller.update(kl, n_steps=50)
    assert controller.value == pytest.approx(0.2 * factor)


def test_micro_batches_of_one_row_add_up_to_the_token_mean():
    mask, losses = torch.tensor([[1] + [0] * 8, [1] * 9]), torch.tensor([[1.0] * 9, [0.0] * 9])
    shares = [
        algos.agg_loss(losses[[row]], mask[[row]], "token-mean", algos.LossTotals(10, 2, 9, mask[[row]].sum(-1)))
        for row in range(2)
    ]
    assert sum(shares).item() == pytest.approx(0.1)


@pytest.mark.parametrize("mode", MODES)
def test_an_empty_mask_gives_zero_even_over_nan(mode):
    losses = torch.full((2, 3), torch.nan, requires_grad=True)
    loss = algos.agg_loss(losses, torch.zeros(2, 3), mode)
    assert loss == 0
    assert torch.autograd.grad(loss, losses)[0].equal(torch.zeros(2, 3))
