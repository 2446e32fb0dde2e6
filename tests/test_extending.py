"""An estimator, a loss, a frozen role and a group filter each take one file."""

import logging
import subprocess
import sys

import pytest

from hpo.errors import ConfigError
from hpo.trainer.main_ppo import run_ppo
from tests.support.runs import (
    ACTOR,
    LOWER_CASE_REWARD,
    MODEL,
    REPOSITORY,
    question_rows,
    quick_config,
    read_jsonl,
    without_timing,
    write_jsonl,
)

ONE_STEP = "trainer.total_training_steps=1"


@pytest.fixture(autouse=True)
def reward_in_this_process(job):
    """A reward process would import each plug-in, and torch with it."""
    job.write("reward.py", LOWER_CASE_REWARD.replace("def ", "async def "))


def test_what_a_plug_in_imports_does_not_load_transformers():
    code = "import sys, hpo.trainer.ppo.core_algos, hpo.collect.group_filters, hpo.plan.roles, hpo.families"
    assert subprocess.run([sys.executable, "-c", f"{code}; sys.exit('transformers' in sys.modules)"]).returncode == 0


def test_the_example_estimator_weights_each_row_by_its_column(job):
    rows = [row | {"extra_info": {"weight": 3}} for row in question_rows(6)]
    write_jsonl(job.data, rows)
    example = [f"plugins={REPOSITORY / 'examples/estimator.py'}", "algorithm.adv_estimator=weighted_grpo"]
    (plain,), (weighted,) = job.run(ONE_STEP, name="plain"), job.run(ONE_STEP, *example)
    for name in ("critic/advantages/max", "actor/grad_norm"):
        assert weighted[name] == pytest.approx(3 * plain[name], rel=1e-5) and plain[name] > 0


def test_the_contributing_page_shows_the_examples_as_they_are():
    page = (REPOSITORY / "CONTRIBUTING.md").read_text()
    for name in ("estimator", "family"):
        assert (REPOSITORY / f"examples/{name}.py").read_text().split('"""', 2)[2].strip() in page


BY_TRAITS = """
from hpo.trainer.ppo import core_algos
from hpo.trainer.ppo.core_algos import EstimatorTraits, LossTraits

@core_algos.register_adv_est("own_gae", EstimatorTraits(needs_critic=True))
def own_gae(token_level_rewards, values, response_mask, gamma, lam):
    return core_algos.compute_gae_advantage_return(token_level_rewards, values, response_mask, gamma, lam)

@core_algos.register_adv_est("own_remax", EstimatorTraits(needs_greedy_baseline=True))
def own_remax(token_level_rewards, reward_baselines, response_mask):
    return core_algos.compute_remax_outcome_advantage(token_level_rewards, reward_baselines, response_mask)

@core_algos.register_policy_loss("own_gpg", LossTraits(has_ratio=False, scales_with_advantage=True))
def own_gpg(old_log_prob, log_prob, advantages, response_mask, loss_agg_mode, config, totals):
    return core_algos.agg_loss(-advantages * log_prob, response_mask, loss_agg_mode, totals), {}

@core_algos.register_adv_est("needs_nonsense", EstimatorTraits(columns=("nonsense",)))
def needs_nonsense(**_): ...
"""


@pytest.fixture(scope="module")
def by_traits(tmp_path_factory):
    (path := tmp_path_factory.mktemp("traits") / "by_traits.py").write_text(BY_TRAITS)
    return f"plugins={path}"


@pytest.mark.parametrize(
    ("key", "name", "more"),
    [
        ("algorithm.adv_estimator", "gae", "critic.enable=true"),
        ("algorithm.adv_estimator", "remax", ONE_STEP),
        (f"{ACTOR}.policy_loss.loss_mode", "gpg", f"{ACTOR}.ppo_epochs=2"),
    ],
)
def test_a_plug_in_with_the_traits_of_a_built_in_part_runs_as_that_does(job, by_traits, key, name, more):
    own, built_in = job.run(by_traits, f"{key}=own_{name}", more), job.run(f"{key}={name}", more, name="built-in")
    assert [row.keys() for row in own] == [row.keys() for row in built_in]  # The timings name the passes that ran.
    assert without_timing(own) == [pytest.approx(row, abs=1e-6) for row in without_timing(built_in)]


def test_what_a_plug_in_cannot_get_is_refused_at_the_start(job, by_traits):
    with pytest.raises(ConfigError, match="no column called 'nonsense'"):
        job.run(by_traits, "algorithm.adv_estimator=needs_nonsense")
    with pytest.raises(ConfigError, match="own_remax takes no `values`"):
        job.run(by_traits, "algorithm.adv_estimator=own_remax", "critic.enable=true")
    assert not (job.folder / "run").exists()


TEACHER = """
from hpo.config.worker_schema import ModelSource
from hpo.plan.roles import RoleSpec, register_role
from hpo.trainer.ppo import core_algos
from hpo.traits import EstimatorTraits

register_role(RoleSpec(name="teacher", model=lambda config: ModelSource("PATH"), column="teacher_log_probs"))

@core_algos.register_adv_est("imitate", EstimatorTraits(columns=("teacher_log_probs", "old_log_probs", "ref_log_prob")))
def imitate(response_mask, teacher_log_probs, old_log_probs, ref_log_prob):
    return (teacher_log_probs - old_log_probs) * response_mask, (ref_log_prob - old_log_probs) * response_mask
"""


@pytest.fixture(scope="module")
def teacher(tmp_path_factory, model_folder):
    (path := tmp_path_factory.mktemp("teacher") / "teacher.py").write_text(TEACHER.replace("PATH", str(model_folder())))
    return [f"plugins={path}", "algorithm.adv_estimator=imitate", ONE_STEP]


def test_a_frozen_role_is_planned_placed_and_run_for_the_column_that_it_adds(job, model_folder, teacher, capsys):
    (itself,) = job.run(*teacher, name="itself")
    assert "The teacher: whole." in capsys.readouterr().out and itself["timing_s/teacher"] > 0
    (other,) = job.run(*teacher, f"{MODEL}.path={model_folder('qwen3')}")
    assert abs(itself["critic/advantages/min"]) < 1e-5 and other["critic/advantages/mean"] < -0.1
    assert abs(other["critic/returns/min"]) < 1e-5, "the reference is still the actor's own starting model"
    job.run(teacher[0], ONE_STEP, name="unused")
    assert "The teacher" not in capsys.readouterr().out.rpartition("Workers")[2]


@pytest.mark.slow
def test_a_frozen_role_is_sharded_like_any_other(job, model_folder, teacher, cluster):
    settings = [*teacher, f"{MODEL}.path={model_folder('qwen3')}"]
    (one,), (two,) = job.run(*settings, name="one"), job.run(*settings, "trainer.n_gpus_per_node=2")
    assert two["actor/grad_norm"] == pytest.approx(one["actor/grad_norm"], rel=1e-4)


def test_a_group_filter_of_ones_own_has_its_groups_replaced(job, capsys):
    code = """
        from hpo.collect.group_filters import GroupFilter, register_group_filter

        @register_group_filter("even")
        class Even(GroupFilter):
            scope = "group"

            def __init__(self, config, final_rewards): ...

            def keep(self, groups):
                return [int(group.samples[0].prompt.label) % 2 == 0 for group in groups]
    """
    plug_in = job.write("even.py", code)
    settings = [f"plugins={plug_in}", "data.shuffle=false", f"trainer.rollout_data_dir={job.folder}", ONE_STEP]
    (row,) = job.run(*settings, "algorithm.group_filters=[even]")
    assert {sample["gts"] for sample in read_jsonl(job.folder / "1.jsonl")} == {"0", "2"}
    assert row["train/filter_pass_rate"] == 2 / 3 and "Groups must pass even." in capsys.readouterr().out
    with pytest.raises(ConfigError, match=r"no group filter called 'evn'\. Did you mean even"):
        job.run(*settings, "algorithm.group_filters=[evn]")


def test_messages_go_through_logging(job, capsys, caplog):
    logger, dry_run = logging.getLogger("hpo"), quick_config(job.arguments("trainer.dry_run=true"))
    with caplog.at_level(logging.WARNING, "hpo"):
        run_ppo(dry_run)
    assert not capsys.readouterr().out
    logger.addHandler(caplog.handler)
    try:
        run_ppo(dry_run)
    finally:
        logger.removeHandler(caplog.handler)
    assert capsys.readouterr().out == caplog.messages[-1] + "\n"
