import pytest
import torch

from hpo.algorithms.masked import masked_whiten
from hpo.trainer.ppo.core_algos import compute_bi_level_gae_advantage_return


def before_whitening(rewards, values, mask, ends, gamma=1.0, lam=1.0):
    rewards, values, mask, ends = (torch.as_tensor(each)[None].float() for each in (rewards, values, mask, ends))
    whitened, returns = compute_bi_level_gae_advantage_return(rewards, values, mask, ends, gamma, lam, 0.95)
    advantages = (returns - values) * mask
    torch.testing.assert_close(whitened, masked_whiten(advantages, mask) * mask, atol=1e-4, rtol=0)
    return advantages[0].tolist()


@pytest.mark.parametrize(
    ("rewards", "expected"),
    [
        ([0, 1, 0, 1], [1.85, 1.75, 0.7, 0.6]),
        ([0, 0, 0, 1], [0.85, 0.75, 0.7, 0.6]),
        ([0, 1, 0, 0], [0.9, 0.8, -0.3, -0.4]),
    ],
    ids=["both turns pay", "the first pays nothing", "the last pays nothing"],
)
def test_two_turns_of_two_tokens(rewards, expected):
    assert before_whitening(rewards, [0.1, 0.2, 0.3, 0.4], [1] * 4, [0, 1, 0, 1]) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("seed", range(5))
def test_it_equals_a_loop_over_the_tokens(seed):
    draw, gamma, lam = torch.Generator().manual_seed(seed), 0.9, 0.8
    rewards, values, chances = torch.rand(3, 40, generator=draw)
    mask, ends = chances > 0.3, chances > 0.8
    mask[int(ends.nonzero().max()) + 1 :] = False
    expected, next_token, next_turn = [0.0] * 40, (0, 0), (0, 0)
    for at in reversed(mask.nonzero().flatten().tolist()):
        discount, (value, advantage) = (0.95, next_turn) if ends[at] else (gamma, next_token)
        expected[at] = float(rewards[at] + discount * value - values[at] + discount * lam * advantage)
        next_token = (values[at], expected[at])
        next_turn = next_token if ends[at] else next_turn
    assert before_whitening(rewards, values, mask, ends, gamma, lam) == pytest.approx(expected, abs=1e-5)
