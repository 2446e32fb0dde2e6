import math

import numpy as np
import pytest
import torch

from hpo.algorithms.correction import correction_metrics, rollout_correction
from hpo.config import load_config
from hpo.config.correction import RolloutCorrectionConfig
from hpo.errors import ConfigError
from hpo.protocol import pad_rows
from hpo.trainer.ppo import core_algos
from tests.support.plain import assert_same_gradient, gradient, load_plain, plain_log_probs
from tests.support.runs import ACTOR, MODEL, quick_config
from tests.support.steps import Step, make_groups, multi_row_groups

KEY = "algorithm.rollout_correction"
W = torch.tensor([[0.25, 0.5, 1, 8], [4, 5, 16, 1]], dtype=torch.float64)
MASK = torch.tensor([[1, 1, 1, 1], [1, 1, 1, 0]])


def corrected(**settings):
    return rollout_correction(W.log(), MASK, RolloutCorrectionConfig(**settings))


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"rollout_is": "token"}, [[0.25, 0.5, 1, 2], [2, 2, 2, 0]]),
        ({"rollout_is": "sequence", "rollout_is_threshold": "100"}, [[1, 1, 1, 1], [100, 100, 100, 0]]),
        ({"rollout_is": "sequence", "rollout_is_batch_normalize": True}, [[2 / 3] * 4, [4 / 3] * 3 + [0]]),
        ({"rollout_is": "token", "rollout_is_threshold": "0.5_5.0"}, [[0, 0.5, 1, 0], [4, 5, 0, 0]]),
        ({"rollout_is_type": "tis", "rollout_is_threshold": "0.5_5.0"}, [[0.5, 0.5, 1, 5], [4, 5, 5, 0]]),
        ({"rollout_is_type": "seq-mask-tis", "rollout_is_threshold": "0.5_5.0"}, [[0.25, 0.5, 1, 8], [0, 0, 0, 0]]),
    ],
)
def test_weights(settings, weights):
    result = corrected(**settings)
    np.testing.assert_allclose(result.weights, weights, rtol=1e-6)
    assert result.kept.equal(MASK.bool())


@pytest.mark.parametrize(
    ("rules", "threshold", "kept"),
    [
        ("token_k1", "0.19_2.1", "0110 1100"),  # It bounds 1/w.
        ("token_k1", "3", "0110 0000"),
        ("token_k2", "1", "1110 1000"),
        ("token_k3", "0.5", "0110 0000"),
        ("seq_mean_k1", "0.2_2.0", "1111 0000"),
        ("seq_sum_k1", "0.001_0.9", "0000 1110"),
        ("seq_max_k2", "3", "1111 0000"),
        ("seq_mean_k3,token_k1", "2,0.2_9", "1110 0000"),
    ],
)
def test_rejection(rules, threshold, kept):
    result = corrected(rollout_rs=rules, rollout_rs_threshold=threshold)
    assert " ".join("".join(map(str, row)) for row in result.kept.int().tolist()) == kept


def test_metrics():
    metrics = correction_metrics(W.log(), MASK, corrected(rollout_is="token", rollout_is_threshold="0.5_5.0"))
    wanted = {"ratio_mean": 34.75 / 7, "ratio_min": 0.25, "ratio_max": 16, "kl": -math.log(320) / 7}
    wanted |= {"masked_fraction": 3 / 7, "rollout_rs_masked_fraction": 0, "rollout_is_mean": 1.5}
    wanted["rollout_is_eff_sample_size"] = 10.5**2 / 42.25 / 7
    assert metrics == pytest.approx({f"rollout_corr/{name}": value for name, value in wanted.items()})


def test_bounds_and_lists_survive_the_command_line():
    typed = ["rollout_is_threshold=0.5_5", "rollout_rs=token_k1,seq_max_k2", "rollout_rs_threshold=1_2,3"]
    settings = load_config([f"+{KEY}.{each}" for each in typed]).algorithm.rollout_correction
    assert settings.bounds == (0.5, 5)
    assert settings.rules == {"token_k1": (0, math.log(2)), "seq_max_k2": (-math.inf, 3)}


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        (["rollout_is_threshold='5_0.5'"], "two in order"),
        (["rollout_is=tokens"], "Did you mean token"),
        (["rollout_rs=token_k1"], "needs rollout_rs_threshold"),
        (["rollout_rs=seq_max_k1", "rollout_rs_threshold=2"], "has no rule"),
        (["rollout_rs=token_k2", "rollout_rs_threshold='1_2'"], "upper bound alone"),
        (["loss_type=reinforce"], "needs bypass_mode"),
    ],
)
def test_bad_settings_are_refused(typed, message):
    with pytest.raises(ConfigError, match=message):
        quick_config([f"{KEY}.{each}" for each in typed])


def test_openrlhfs_baseline_and_k2():
    rewards = torch.tensor([[0, 30.0], [0, 0], [1, 0], [0, 0]])
    mask = torch.tensor([[1, 1], [1, 0], [1, 0], [1, 1]])
    got, _ = core_algos.get_adv_estimator_fn("reinforce_baseline")(rewards, mask, list("aabb"))
    tokens = np.array([10, 10, -10, 0.5, -0.5, -0.5])
    np.testing.assert_allclose(got[mask.bool()], (tokens - tokens.mean()) / tokens.std(), rtol=1e-6)
    assert core_algos.kl_penalty(torch.tensor([-1.0, -9]), torch.tensor([-2.0, -1]), "k2_capped").tolist() == [0.5, 10]


def off_policy(groups):
    """The tiny model's log-probs are near -6, so these give weights on both sides of every bound."""
    random = np.random.default_rng(0)
    for row in (row for group in groups for sample in group.samples for row in sample.trajectory.rows):
        row.log_probs = random.uniform(-7, -5, len(row.log_probs)).astype(np.float32) * row.sampled
    return groups


CASES = {
    "icepop": ["rollout_is=token", "rollout_is_threshold='0.5_5.0'"],
    "normalised": ["rollout_is=sequence", "rollout_is_batch_normalize=true"],
    "seq-mask-tis": ["rollout_is_type=seq-mask-tis", "rollout_is_threshold='0.8_5.0'"],
    "rejection": ["rollout_is=token", "rollout_rs=token_k1", "rollout_rs_threshold=2"],
    "bypass": ["bypass_mode=true"],
    "reinforce": ["bypass_mode=true", "loss_type=reinforce", "rollout_is=token"],
}
CASES["normalised reinforce"] = [*CASES["reinforce"][:2], *CASES["normalised"]]


@pytest.mark.parametrize("case", CASES)
def test_the_gradient_is_that_of_the_plain_formula(model_folder, case):
    settings = [*(f"{KEY}.{each}" for each in CASES[case]), f"{ACTOR}.ppo_max_token_len_per_gpu=22"]
    step, model = Step(model_folder(), *settings, groups=off_policy(make_groups())), load_plain(model_folder())
    columns = step.batch.non_tensor_batch
    log_probs, _ = plain_log_probs(model, columns["prompt_ids"], columns["response_ids"])
    mask, advantages = pad_rows(map(np.ones_like, columns["response_ids"])), pad_rows(columns["advantages"])
    log_w = (log_probs - pad_rows(columns["rollout_log_probs"])) * mask
    weights, kept = rollout_correction(log_w, mask, step.config.algorithm.rollout_correction)
    losses = -weights * advantages * log_probs
    if case == "bypass":
        losses = torch.maximum(-advantages * log_w.exp(), -advantages * log_w.exp().clamp(0.8, 1.2))
        losses = torch.where(advantages < 0, torch.minimum(losses, -3 * advantages), losses)
    (losses[kept].sum() / kept.sum()).backward()
    assert_same_gradient(step.gradient(), gradient(model))
    assert ("timing_s/old_log_prob" in step.metrics) == (case.split()[0] in ("normalised", "seq-mask-tis", "rejection"))
    assert (step.metrics["rollout_corr/masked_fraction"] > 0) == (case in ("icepop", "seq-mask-tis", "rejection"))


@pytest.mark.parametrize("case", CASES)
def test_episodes_of_several_rows_have_one_gradient_on_two_ranks(model_folder, pool, case):
    settings = [*(f"{KEY}.{each}" for each in CASES[case]), f"{ACTOR}.loss_agg_mode=seq-mean-token-mean"]
    settings += [f"{ACTOR}.ppo_epochs=2", f"{ACTOR}.entropy_coeff=0.1"]
    split = [f"{MODEL}.share_prefix=false", f"{ACTOR}.ppo_micro_batch_size_per_gpu=1"]
    whole = Step(model_folder(), *settings, groups=off_policy(multi_row_groups()))
    spread = Step(model_folder(), *settings, *split, groups=off_policy(multi_row_groups()), pool=pool(2))
    assert_same_gradient(spread.gradient(), whole.gradient())


def test_bypass_mode_runs_no_old_pass_and_compares_the_engine_before_any_update(model_folder):
    groups, model = make_groups(), load_plain(model_folder())
    for row in (sample.trajectory.rows[0] for group in groups for sample in group.samples):
        row.log_probs = plain_log_probs(model, [row.prompt_ids], [row.response_ids])[0][0].detach().numpy()
    settings = [f"{KEY}.bypass_mode=true", f"{ACTOR}.ppo_mini_batch_samples=4", f"{ACTOR}.optim.lr=1e-2"]
    step = Step(model_folder(), *settings, groups=groups)
    assert len(step.gradients["actor"]) == 3 and "timing_s/old_log_prob" not in step.metrics
    assert step.metrics["rollout/logprob_diff_max"] < 1e-4 < abs(step.metrics["actor/ppo_kl"])


def test_a_loss_that_takes_no_weights_is_refused(model_folder):
    core_algos.register_policy_loss("unweighted")(lambda old_log_prob, log_prob, **_: None)
    with pytest.raises(ConfigError, match="to take rollout_is_weights"):
        Step(model_folder(), f"{KEY}.rollout_is=token", f"{ACTOR}.policy_loss.loss_mode=unweighted")
