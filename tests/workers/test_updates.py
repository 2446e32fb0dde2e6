"""The update on a fixed batch, through the controller's own planning. Gradients are taken before clipping."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from hpo.batch.groups import Group
from hpo.protocol import object_column, pad_rows
from hpo.trainer.ppo import core_algos
from tests.support import scripted
from tests.support.plain import assert_same_gradient, gradient, load_plain, plain_log_probs, relative_error
from tests.support.runs import ACTOR, MODEL, ROLLOUT
from tests.support.steps import ALL_TERMS, GAE, Step, make_groups, multi_row_groups

MODES = ["token-mean", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"]
LAYOUTS = [
    [f"{MODEL}.share_prefix=false"],
    [f"{ACTOR}.ppo_max_token_len_per_gpu=22"],
    [f"{ACTOR}.ppo_micro_batch_size_per_gpu=1"],
    [f"{ACTOR}.ppo_micro_batch_size_per_gpu=1", f"{MODEL}.share_prefix=false"],
    [f"{MODEL}.enable_gradient_checkpointing=false", "critic.model.enable_gradient_checkpointing=false"],
]
LOSS = f"{ACTOR}.policy_loss.loss_mode"
CLIP_COV = [f"{LOSS}=clip_cov", f"{ACTOR}.policy_loss.clip_cov_ratio=0.2", f"{ACTOR}.policy_loss.clip_cov_lb=0"]
KL_COV = [f"{LOSS}=kl_cov", f"{ACTOR}.policy_loss.kl_cov_ratio=0.4"]
OTHER_LOSSES = {name: [f"{LOSS}={name}"] for name in ("sapo", "geo_mean", "gpg")}
OTHER_LOSSES |= {"clip_cov": CLIP_COV, "kl_cov": KL_COV}


@core_algos.register_policy_loss("verl_style")
def verl_style_loss(old_log_prob, log_prob, advantages, response_mask, loss_agg_mode, config, rollout_is_weights=None):
    assert config.clip_ratio_low == config.clip_ratio_high == 0.2
    losses = -advantages * (log_prob - old_log_prob).exp()
    return core_algos.agg_loss(losses, response_mask, loss_agg_mode, **config.global_batch_info), {"actor/own": 2.0}


def aggregate_by_hand(losses, mask, episodes, mode):
    sums, counts = (
        torch.zeros(max(episodes) + 1).index_add(0, torch.tensor(episodes), x.sum(-1)) for x in (losses * mask, mask)
    )
    by_mode = [sums.sum() / counts.sum(), sums.mean(), (sums / counts).mean(), sums.mean() / 10]
    return by_mode[MODES.index(mode)]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("loss", ["vanilla", "verl_style"])
@pytest.mark.parametrize("make", [make_groups, multi_row_groups])
def test_the_gradient_is_that_of_the_plain_loss_on_padded_rows(model_folder, mode, loss, make):
    settings = [f"{ACTOR}.loss_agg_mode={mode}", f"{ACTOR}.policy_loss.loss_mode={loss}", f"{ROLLOUT}.temperature=0.6"]
    step = Step(model_folder(), *ALL_TERMS, *settings, f"{ACTOR}.ppo_max_token_len_per_gpu=22", groups=make())
    plain, columns = load_plain(model_folder()), step.batch.non_tensor_batch
    log_probs, entropy = plain_log_probs(plain, columns["prompt_ids"], columns["response_ids"], 0.6)
    gap = pad_rows(columns["ref_log_prob"]) - log_probs
    policy = -pad_rows(columns["advantages"]) * (log_probs - log_probs.detach()).exp()
    terms = {"actor/pg_loss": policy, "actor/kl_loss": (gap.exp() - gap - 1).clamp(max=10), "entropy": entropy}
    mask = pad_rows(columns["response_mask"]).float()
    want = {name: aggregate_by_hand(term, mask, columns["episode"].tolist(), mode) for name, term in terms.items()}
    (want["actor/pg_loss"] + 0.3 * want["actor/kl_loss"] - 0.1 * want["entropy"]).backward()
    assert_same_gradient(step.gradient(), gradient(plain))
    for name in ("actor/pg_loss", "actor/kl_loss"):
        assert step.metrics[name] == pytest.approx(want[name].item(), abs=1e-5)
    assert step.metrics["actor/entropy"] == pytest.approx((entropy * mask).sum().item() / mask.sum().item())


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("role", "term"),
    [
        ("actor", []),
        ("actor", [f"{ACTOR}.use_kl_loss=true"]),
        ("actor", [f"{ACTOR}.entropy_coeff=0.1"]),
        ("critic", ["algorithm.adv_estimator=gae"]),
    ],
    ids=["policy", "kl", "entropy", "value"],
)
def test_no_term_depends_on_the_layout(model_folder, mode, role, term):
    scores = [[0] * 3] * 3 if role == "actor" and term else ([1, 0, 0.5], [1, 1, 1], [0, 2, 0])  # The term alone.
    whole, *others = (
        Step(model_folder(), f"{ACTOR}.loss_agg_mode={mode}", *term, *layout, groups=make_groups(scores))
        for layout in ([], *LAYOUTS)
    )
    for other in others:
        assert_same_gradient(other.gradient(role), whole.gradient(role))


def test_rows_of_zero_advantage_are_skipped_and_still_count(model_folder):
    skipping, running_all = Step(model_folder()), Step(model_folder(), f"{ACTOR}.policy_loss.loss_mode=verl_style")
    assert_same_gradient(skipping.gradient(), running_all.gradient())
    assert running_all.metrics["perf/tokens_computed"] == 12 + 14 + 5 + 13 + 9 + 15
    assert skipping.metrics["perf/tokens_computed"] == 12 + 10 + 9 + 15  # No second group, and no score of 0.5.
    assert running_all.metrics["actor/own"] == pytest.approx(2.0)


def moved_step(folder, *settings, skips=True, pool=None):
    """Its gradient is taken after the weights have left the old policy, by the same amount on every layout."""
    step = Step(folder, f"{ACTOR}.ppo_epochs=2", f"{ACTOR}.optim.lr=0", *settings, groups=[], pool=pool)
    step.learner.passes = replace(step.learner.passes, skips_zero_advantage=skips)
    train = step.learner.actor.train
    step.learner.actor.train = lambda *given: (step.roles["actor"].workers.execute_all_sync("perturb"), train(*given))[
        1
    ]
    step.learn(make_groups(([4, 0, 0.5], [1, 1, 1], [0, 2, 0])), 1)
    return step


@pytest.mark.parametrize("loss", OTHER_LOSSES)
def test_no_loss_depends_on_micro_batches_or_on_skipping_rows(model_folder, loss):
    plain = moved_step(model_folder(), *OTHER_LOSSES[loss], *LAYOUTS[3], skips=False)
    fast = moved_step(model_folder(), *OTHER_LOSSES[loss])
    assert_same_gradient(fast.gradient(), plain.gradient())
    assert fast.metrics["actor/pg_loss"] == pytest.approx(plain.metrics["actor/pg_loss"], abs=1e-6)
    assert fast.metrics["perf/tokens_computed"] < 2 * 68  # Two epochs over every row.


@pytest.mark.parametrize("loss", OTHER_LOSSES)
def test_no_loss_depends_on_the_ranks(model_folder, pool, loss):
    spread, single = (moved_step(model_folder(), *OTHER_LOSSES[loss], pool=p) for p in (pool(2), None))
    assert_same_gradient(spread.gradient(), single.gradient())


def test_kl_cov_runs_a_row_of_zero_advantage_that_has_a_chosen_token(model_folder):
    columns = moved_step(model_folder(), *KL_COV).batch.non_tensor_batch
    assert any(row.any() and not a.any() for row, a in zip(columns["chosen"], columns["advantages"], strict=True))


def test_kl_cov_has_no_penalty_before_the_weights_move(model_folder):
    rebatched = f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu=1"
    assert_same_gradient(Step(model_folder(), *KL_COV, rebatched).gradient(), Step(model_folder()).gradient())


def test_each_mini_batch_and_each_step_chooses_its_own_tokens(model_folder):
    def chosen(*settings, step=1):
        return Step(model_folder(), *CLIP_COV, *settings, step=step).batch.non_tensor_batch["chosen"]

    by_group = np.add.reduceat([row.sum() for row in chosen(f"{ACTOR}.ppo_mini_batch_size=1")], [0, 3, 6])
    assert by_group.tolist() == [14 // 5, 0, 15 // 5]  # Nothing covaries in the second group.
    first, second = np.concatenate(chosen()), np.concatenate(chosen(step=2))
    assert first.sum() == second.sum() == 42 // 5 and (first != second).any()


@pytest.mark.parametrize("scores", [([1, 0, 2],) * 3, ([1, 1, 1], [1, 0, 2], [1, 0, 2])])
def test_the_gpg_loss_needs_no_old_log_prob_pass(model_folder, scores):
    step = Step(model_folder(), f"{LOSS}=gpg", f"{ACTOR}.ppo_mini_batch_size=1", groups=make_groups(scores))
    one_row_for_the_engines_check = (12 + 1) * (scores[0] == [1, 1, 1])
    assert step.actor.module.tokens_computed == step.metrics["perf/tokens_computed"] + one_row_for_the_engines_check
    assert "rollout/logprob_diff_max" in step.metrics


def test_a_batch_of_zero_advantages_still_steps_the_optimiser(model_folder):
    steps = [
        Step(model_folder(), f"{ACTOR}.optim.lr=1e-3", f"{ACTOR}.policy_loss.loss_mode={loss}")
        for loss in ("vanilla", "verl_style")
    ]
    moves = []
    for step in steps:
        before = step.weights()
        step.learn(make_groups([[0.35] * 3] * 3), step=2)
        moves.append(step.weights() - before)
    assert relative_error(*moves) < 1e-3
    assert [steps[0].metrics[name] for name in ("perf/tokens_computed", "actor/grad_norm", "actor/pg_loss")] == [
        0,
        0,
        0,
    ]


@pytest.mark.parametrize("estimator", ["grpo", "grpo_passk", "gpg", "rloo", "opo", "reinforce_plus_plus_baseline"])
def test_the_one_survivor_of_a_group_has_no_advantage(model_folder, estimator):
    groups = make_groups([[5] * 3] * 3)
    for sample in groups[0].samples[1:]:
        sample.error = "It failed."
    step = Step(model_folder(), f"algorithm.adv_estimator={estimator}", f"{ROLLOUT}.n=3", groups=groups)
    assert (len(step.batch), step.metrics["critic/rewards/min"], step.metrics["actor/grad_norm"]) == (7, 5, 0)


def test_one_update_a_batch_needs_no_old_log_prob_pass(model_folder):
    once, twice = Step(model_folder()), Step(model_folder(), f"{ACTOR}.ppo_epochs=2")
    assert_same_gradient(once.gradient(), twice.gradients["actor"][0])
    assert once.actor.module.tokens_computed == once.metrics["perf/tokens_computed"]
    assert twice.actor.module.tokens_computed == 3 * once.actor.module.tokens_computed


def test_the_reference_and_the_critic_compute_a_prompt_once(model_folder):
    step = Step(model_folder(), *ALL_TERMS, "algorithm.adv_estimator=gae")
    assert (step.reference.module.tokens_computed, step.critic.module.tokens_computed) == (68, 2 * 68)


def test_mini_batches_count_prompts_and_the_last_may_be_smaller(model_folder):
    step = Step(model_folder(), f"{ACTOR}.ppo_mini_batch_size=2", f"{ACTOR}.optim.lr=0")
    alone = [Step(model_folder(), groups=make_groups()[part]).gradient() for part in (slice(2), slice(2, 3))]
    assert_same_gradient(step.gradient(), torch.cat(alone))


@pytest.mark.parametrize("mode", MODES)
def test_a_row_with_no_trained_token_changes_nothing(model_folder, mode):
    groups = multi_row_groups()
    idle = scripted.sample("b", [([5, 6], [7, 8])], 0)
    idle.trajectory.rows[0].sampled[:] = False
    settings = [*ALL_TERMS, f"{ACTOR}.loss_agg_mode={mode}", *LAYOUTS[3]]
    with_idle = Step(model_folder(), *settings, groups=[*groups, Group("b", [idle])])
    assert_same_gradient(with_idle.gradient(), Step(model_folder(), *settings, groups=groups).gradient())


def test_a_gradient_that_is_not_finite_skips_the_update(model_folder):
    step = Step(model_folder())
    before, columns = step.weights(), step.batch.non_tensor_batch
    columns["advantages"] = object_column(row + np.nan for row in columns["advantages"])
    assert step.learner.actor.train(step.batch, step.learner.passes.actor, 1e-3).metrics["actor/skipped_updates"] == 1
    assert step.weights().equal(before)


def test_the_actor_waits_for_the_critics_warm_up(model_folder):
    step = Step(model_folder(), "algorithm.adv_estimator=gae", "trainer.critic_warmup=2")
    assert [len(each) for each in step.gradients.values()] == [0, 1]
    step.learn(make_groups(), step=2)
    assert [len(each) for each in step.gradients.values()] == [1, 2]


def test_weights_leave_in_bounded_buckets_with_tied_ones_once(model_folder):
    actor = Step(model_folder()).actor
    buckets = list(actor.weight_buckets(max_bytes=10_000))
    assert all(len(bucket) == 1 or sum(weight.nbytes for weight in bucket.values()) <= 10_000 for bucket in buckets)
    assert [name for bucket in buckets for name in bucket] == [name for name, _ in actor.policy().named_parameters()]


SEVERAL_UPDATES = [f"{ACTOR}.ppo_epochs=3", f"{ACTOR}.optim.lr=1e-2", "critic.optim.lr=1e-2"]
KL_LOSS, KL_REWARD = f"{ACTOR}.use_kl_loss=true", "algorithm.use_kl_in_reward=true"
STRONG_KL = [KL_REWARD, "algorithm.kl_ctrl.kl_coef=0.5"]
OPTIONS = [
    # gdpo needs the rewards' extras, so test_newer_algorithms.py has its case.
    *(
        ([], f"algorithm.adv_estimator={name}")
        for name in core_algos.AdvantageEstimator
        if name not in ("grpo", "gdpo")
    ),
    *(([], f"{ACTOR}.loss_agg_mode={mode}") for mode in MODES[1:]),
    *(([], f"{ACTOR}.policy_loss.loss_mode={loss}") for loss in ("gspo", "cispo")),
    *((settings, loss) for loss, *settings in OTHER_LOSSES.values()),
    *(([f"{LOSS}=sapo"], f"{ACTOR}.{o}") for o in ("tau_pos=3", "tau_neg=3")),
    ([f"{LOSS}=geo_mean"], f"{ACTOR}.clip_ratio_high=5"),
    *((CLIP_COV, f"{ACTOR}.policy_loss.clip_cov_{o}") for o in ("ratio=0.1", "lb=0.5", "ub=0.3")),
    (CLIP_COV, "trainer.seed=1"),
    *((KL_COV, f"{ACTOR}.policy_loss.{o}") for o in ("kl_cov_ratio=0.1", "ppo_kl_coef=1")),
    ([f"{ACTOR}.loss_agg_mode={MODES[3]}"], f"{ACTOR}.loss_scale_factor=3"),
    (["algorithm.adv_estimator=grpo_passk"], "algorithm.norm_adv_by_std_in_grpo=false"),
    *(([], f"{ACTOR}.{o}") for o in ("clip_ratio=0.05", "clip_ratio_low=0.9", "clip_ratio_high=5")),
    ([f"{ACTOR}.ppo_mini_batch_size=1"], f"{ACTOR}.clip_ratio_c=1.01"),
    *(([], f"{ACTOR}.{o}") for o in ("entropy_coeff=0.1", "grad_clip=1e-7", "use_kl_loss=true")),
    *(([], f"{ACTOR}.optim.{o}") for o in ("lr=1e-3", "weight_decay=5", "betas=[0.1,0.5]", "lr_warmup_steps=5")),
    *(([], f"{ACTOR}.optim.{o}") for o in ("lr_warmup_steps_ratio=0.5", "lr_scheduler_type=cosine")),
    ([], "algorithm.norm_adv_by_std_in_grpo=false"),
    ([], f"{ROLLOUT}.temperature=0.6"),
    ([], KL_REWARD),
    ([KL_LOSS], f"{ACTOR}.kl_loss_coef=0.5"),
    *(([KL_LOSS, f"{ACTOR}.kl_loss_coef=0.5"], f"{ACTOR}.kl_loss_type={kind}") for kind in ("k1", "abs", "k2")),
    ([KL_REWARD], STRONG_KL[1]),
    *((STRONG_KL, f"algorithm.kl_penalty={kind}") for kind in ("abs", "k2", "low_var_kl")),
    (["algorithm.adv_estimator=reinforce_plus_plus"], "algorithm.gamma=0.5"),
    *(([GAE], o) for o in ("algorithm.gamma=0.5", "algorithm.lam=0.5", "critic.cliprange_value=0.01")),
    *(([GAE], o) for o in ("critic.optim.lr=1e-3", "critic.grad_clip=1e-7")),
]


@pytest.mark.parametrize(("context", "option"), OPTIONS, ids=[option for _, option in OPTIONS])
def test_no_option_is_dead(model_folder, context, option):
    role = "critic" if option.startswith("critic") else "actor"
    without, with_option = (
        Step(model_folder(), *SEVERAL_UPDATES, *context, *extra, step=3) for extra in ([], [option])
    )
    assert relative_error(with_option.gradient(role), without.gradient(role)) > 1e-4
