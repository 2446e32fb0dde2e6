"""GDPO, the token baselines, DPPO, DRO, the + estimators, token-sum and PF-PPO in whole steps."""

import numpy as np
import pytest
import torch

from hpo.batch.batch import joined
from hpo.batch.building import build_batch
from hpo.batch.groups import all_samples
from hpo.errors import RewardError
from hpo.protocol import pad_rows
from hpo.trainer.ppo import core_algos
from tests.support.plain import assert_same_gradient, load_plain, relative_error
from tests.support.runs import ACTOR
from tests.support.steps import Step, make_groups, multi_row_groups

TWO_UPDATES = [f"{ACTOR}.ppo_epochs=2", f"{ACTOR}.optim.lr=1e-3"]
LOSS = f"{ACTOR}.policy_loss.loss_mode"
GDPO = ["algorithm.adv_estimator=gdpo", "algorithm.gdpo_reward_keys=[length,parity]"]
OPTIONS = {
    "gdpo": GDPO,
    "token baseline": ["algorithm.adv_estimator=optimal_token_baseline"],
    "tir token baseline": [
        "algorithm.adv_estimator=tir_optimal_token_baseline",
        "algorithm.rollout_correction.rollout_is=token",
    ],
    "dppo_tv": [f"{LOSS}=dppo_tv", f"{ACTOR}.clip_ratio=1e-4", *TWO_UPDATES],
    "dppo_kl": [f"{LOSS}=dppo_kl", f"{ACTOR}.clip_ratio=1e-5", *TWO_UPDATES],
    "dro": [f"{LOSS}=dro", f"{ACTOR}.policy_loss.dro_beta=2", *TWO_UPDATES],
    "k3+": [f"{ACTOR}.use_kl_loss=true", f"{ACTOR}.kl_loss_coef=1", f"{ACTOR}.kl_loss_type=k3+"],
    "token-sum": [f"{ACTOR}.loss_agg_mode=token-sum"],
    "pf_ppo": ["algorithm.use_pf_ppo=true"],
}


def groups_with_extras():
    groups = [*make_groups()[:2], *multi_row_groups()]
    for number, sample in enumerate(all_samples(groups)):
        sample.extras = {"length": len(sample.trajectory.response_ids), "parity": number % 2}
    return groups


@pytest.mark.parametrize("name", OPTIONS)
def test_an_option_changes_the_gradient_and_the_layout_does_not(model_folder, pool, name):
    def last_gradient(*settings, **more):
        return Step(model_folder(), *settings, groups=groups_with_extras(), **more).gradients["actor"][-1]

    alone, settings = last_gradient(*OPTIONS[name]), OPTIONS[name]
    assert relative_error(alone, last_gradient(*(each for each in settings if each in TWO_UPDATES))) > 0.01
    spread = last_gradient(*settings, f"{ACTOR}.ppo_max_token_len_per_gpu=22", pool=pool(2))
    # Adam's first step magnifies rounding, so a second update's gradient agrees less closely.
    assert relative_error(spread, alone) <= (1e-4 if TWO_UPDATES[0] in settings else 1e-5)


@pytest.mark.parametrize("name", ["llama", "gpt2"], ids=["packed", "plain"])
def test_the_token_baseline_reads_the_squared_probabilities_at_the_runs_temperature(model_folder, name):
    settings = [*OPTIONS["token baseline"], "actor_rollout_ref.rollout.temperature=0.5"]
    batch, plain = Step(model_folder(name), *settings).batch, load_plain(model_folder(name))
    for prompt, response, got in zip(batch.prompt_ids, batch.response_ids, batch.sum_pi_squared, strict=True):
        logits = plain(torch.from_numpy(np.concatenate([prompt, response]))[None]).logits[0, len(prompt) - 1 : -1]
        assert got == pytest.approx((logits / 0.5).softmax(-1).square().sum(-1).detach().numpy(), rel=1e-4)
    columns = (batch.token_level_scores, batch.response_mask, batch.old_log_probs, batch.sum_pi_squared)
    rewards, mask, *others = map(pad_rows, columns)
    want, _ = core_algos.compute_optimal_token_baseline_advantage(rewards, mask, batch.uid, *others)
    torch.testing.assert_close(pad_rows(batch.advantages), want)


def test_gdpo_reads_the_rewards_extras_and_names_one_that_is_missing(model_folder):
    groups = groups_with_extras()[:2]
    batch = Step(model_folder(), *GDPO, groups=groups).batch
    parts = torch.tensor([[*sample.extras.values()] for group in groups for sample in group.samples])
    mask = pad_rows(batch.response_mask).long()
    want, _ = core_algos.compute_gdpo_outcome_advantage(mask.float(), mask, batch.uid, parts)
    torch.testing.assert_close(pad_rows(batch.advantages), want)
    del groups[1].samples[0].extras["parity"]
    with pytest.raises(RewardError, match=r"line 1: algorithm.gdpo_reward_keys names parity.* has: length"):
        Step(model_folder(), *GDPO, groups=groups)


def test_pf_ppo_trains_on_copies_of_whole_episodes_and_computes_them_once(model_folder):
    groups = [*make_groups([[0] * 3] * 3)[:2], *multi_row_groups()]
    for sample, score in zip(groups[2].samples, (0, 1, 0), strict=True):  # The second has two rows.
        sample.token_scores[-1] = score
    step = Step(model_folder(), *OPTIONS["pf_ppo"], groups=groups)
    assert joined(step.batch.response_ids).tolist() == [9, 22, 23, 24, 25] * 9
    assert step.batch.episode.tolist() == np.arange(9).repeat(2).tolist() and len(set(step.batch.uid)) == 3
    assert step.metrics["perf/tokens_computed"] == 10
    once = Step(model_folder(), groups=[])
    once.learner.advantages.add_to(batch := build_batch(groups[2:]))
    once.learner.update(batch[batch.episode == 1], 1, {})
    assert_same_gradient(step.gradient(), once.gradient())
