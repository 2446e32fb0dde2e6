"""Whole runs on a tiny model."""

import json
import shutil
from statistics import fmean

import pytest
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM, AutoTokenizer

from hpo.config import load_config
from hpo.errors import ConfigError, DataError, HpoError, RewardError
from tests.support.runs import (
    ACTOR,
    MODEL,
    ROLLOUT,
    question_rows,
    read_jsonl,
    without_timing,
    write_jsonl,
)
from tests.support.tiny import save_model

VERLS_METRICS = [
    *(
        f"actor/{name}"
        for name in ("pg_loss", "pg_clipfrac", "pg_clipfrac_lower", "ppo_kl", "entropy", "grad_norm", "lr")
    ),
    *(
        f"critic/{name}/{part}"
        for name in ("score", "rewards", "advantages", "returns")
        for part in ("mean", "max", "min")
    ),
    *(f"{name}_length/{part}" for name in ("response", "prompt") for part in ("mean", "max", "min", "clip_ratio")),
    *(f"timing_s/{name}" for name in ("step", "gen", "reward", "adv", "update_actor")),
    *(f"perf/{name}" for name in ("total_num_tokens", "time_per_step", "throughput", "tokens_computed", "mfu")),
    *("training/global_step", "training/epoch", "rollout/staleness_max", "reward/error_rate"),
]


def test_a_run_leaves_what_the_manual_says(job, capsys):
    folders = [f"trainer.{name}_data_dir={job.folder / name}" for name in ("rollout", "validation")]
    validation = [f"data.val_files={job.data}", "trainer.test_freq=2", "trainer.log_val_generations=1"]
    metrics = job.run(*folders, *validation, "trainer.total_training_steps=3", "trainer.logger=[console,tensorboard]")
    assert [(row["step"], "val-core/toy/reward/mean@1" in row) for row in metrics] == [
        (0, True),
        (1, False),
        (2, True),
        (3, True),
    ]
    assert not set(VERLS_METRICS) - set(metrics[1])

    samples = read_jsonl(job.folder / "rollout" / "1.jsonl")
    assert len(samples) == 8 and samples[0]["input"].startswith("user\nQuestion")
    assert all(each["score"] == sum("a" <= letter <= "z" for letter in each["output"]) / 8 for each in samples)
    assert metrics[1]["critic/score/mean"] == fmean(each["score"] for each in samples)
    assert sorted(path.name for path in (job.folder / "validation").iterdir()) == ["0.jsonl", "2.jsonl", "3.jsonl"]

    run = job.folder / "run"
    final = AutoModelForCausalLM.from_pretrained(run / "final")
    assert final.lm_head.weight is final.model.embed_tokens.weight
    assert final.generate(
        **AutoTokenizer.from_pretrained(run / "final")("Hi", return_tensors="pt"), max_new_tokens=2
    ).shape == (1, 4)
    assert load_config([], "config", run).trainer.test_freq == 2
    scalars = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("critic/score/mean")
    assert [(each.step, each.value) for each in scalars] == [
        (row["step"], row["critic/score/mean"]) for row in metrics[1:]
    ]
    printed = capsys.readouterr().out
    assert "step:3 - critic/score/mean:" in printed and "0:00:00 left" in printed and "' -> " in printed


@pytest.mark.parametrize("estimator", ["grpo", "gae", "remax"])
def test_the_reward_rises(job, estimator):
    settings = [
        "trainer.total_training_steps=20",
        f"{ACTOR}.optim.lr=1e-2",
        "critic.optim.lr=1e-3",
        "data.train_batch_size=6",
    ]
    scores = [
        row["critic/score/mean"] for row in job.run(*settings, f"algorithm.adv_estimator={estimator}", f"{ROLLOUT}.n=8")
    ]
    assert fmean(scores[-3:]) > fmean(scores[:3]) + 0.3


@pytest.mark.parametrize("name", ["qwen3_moe", "mistral", "gpt2"])
def test_engine_and_trainer_agree_at_every_step(job, model_folder, capsys, name):
    sampling = [f"{ROLLOUT}.{setting}" for setting in ("temperature=0.6", "top_k=20", "top_p=0.95")]
    metrics = job.run(
        *sampling, f"{MODEL}.path={model_folder(name)}", f"{ACTOR}.use_kl_loss=true", f"{ACTOR}.entropy_coeff=0.1"
    )
    assert all(row["rollout/logprob_diff_max"] < 1e-4 and row["rollout/staleness_max"] == 0 for row in metrics)
    assert metrics[0]["actor/kl_loss"] == 0 < metrics[1]["actor/kl_loss"]
    assert ("takes the plain path" in capsys.readouterr().out) == (name == "gpt2")


def test_sharing_the_prefix_changes_the_work_and_nothing_else(job):
    sizes = ["data.max_prompt_length=512", "data.truncation=left", "data.max_response_length=32", f"{ROLLOUT}.n=8"]
    write_jsonl(job.data, [row | {"prompt": f"{'x' * 600}{number}"} for number, row in enumerate(question_rows(2))])
    settings = [*sizes, f"{ROLLOUT}.ignore_eos=true", f"{ACTOR}.entropy_coeff=0.01", "trainer.total_training_steps=1"]
    (shared,), (separate,) = (job.run(*settings, f"{MODEL}.share_prefix={on}", name=str(on)) for on in (True, False))
    # The two prompts differ only near their ends, and a few responses may begin alike.
    assert 1000 < shared["perf/tokens_computed"] < 1050 and separate["perf/tokens_computed"] == 8704
    assert (shared["perf/tokens_computed"] + shared["perf/tokens_saved"], separate["perf/tokens_saved"]) == (8704, 0)
    assert shared["critic/score/mean"] == separate["critic/score/mean"]
    assert shared["actor/grad_norm"] == pytest.approx(separate["actor/grad_norm"], rel=1e-5)


def test_the_seed_decides_the_run_and_validation_does_not_disturb_it(job):
    sampled_validation = [f"{ROLLOUT}.val_kwargs.{setting}" for setting in ("n=2", "do_sample=true", "temperature=1")]
    job.run(name="plain")
    validated = job.run(f"data.val_files={job.data}", "trainer.test_freq=1", *sampled_validation, name="validated")
    job.run("trainer.seed=1", name="other")
    assert job.has_same_weights("plain", "validated") and not job.has_same_weights("plain", "other")
    assert validated[0]["val-aux/toy/reward/std@2"] > 0 and "val-core/toy/reward/pass@2" in validated[0]


def test_a_reward_that_draws_random_numbers_follows_the_seed(job):
    reward = job.write("noisy.py", "import random\ndef compute_score(**_):\n    return random.random()")
    one, three, other = (
        without_timing(job.run(f"custom_reward_function.path={reward}", setting))
        for setting in ("reward_model.num_workers=1", "reward_model.num_workers=3", "trainer.seed=1")
    )
    assert one == three
    assert len({row[f"critic/score/{part}"] for row in one + other for part in ("min", "max")}) == 8


def test_any_end_token_of_the_generation_config_ends_a_response(job, tokenizer):
    folder = save_model("llama", tokenizer, job.folder / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(260))}))
    lengths = [job.run(f"{MODEL}.path={folder}", f"{ROLLOUT}.ignore_eos={ignore}")[0] for ignore in (False, True)]
    assert [(row["response_length/max"], row["response_length/clip_ratio"]) for row in lengths] == [(1, 0), (8, 1)]


def test_val_only_needs_no_training_data_and_trains_nothing(job):
    (row,) = job.run(
        "trainer.val_only=true", f"data.val_files={job.data}", "data.train_files=[]", "data.val_batch_size=4"
    )
    assert without_timing([row]) == without_timing(job.run(f"data.val_files={job.data}", name="trained")[:1])
    assert not (job.folder / "run" / "final").exists()


def test_data_that_a_filter_uses_up_still_ends_with_a_validation_and_a_save(job):
    reward = job.write(
        "some.py",
        "def compute_score(solution_str, extra_info, **_):\n"
        "    return extra_info['index'] % 2 * sum(solution_str.encode())",
    )
    settings = ["algorithm.filter_groups.enable=true", "trainer.total_epochs=1", "trainer.total_training_steps=null"]
    ends = [
        "trainer.save_freq=9",
        "trainer.test_freq=9",
        f"data.val_files={job.data}",
        "trainer.val_before_train=false",
    ]
    (row,) = job.run(*settings, *ends, f"custom_reward_function.path={reward}")
    assert row["critic/score/min"] > 0 and "val-core/toy/reward/mean@1" in row
    assert (job.folder / "run" / "global_step_1").is_dir()


@pytest.mark.parametrize(
    ("manager", "code"),
    [
        (
            "naive",
            "async def mine(data_source, solution_str, ground_truth, extra_info, bonus, api_key):\n"
            "    return {'score': bonus, 'size': 3}",
        ),
        (
            "batch",
            "def mine(data_sources, solution_strs, ground_truths, extra_infos, bonus, api_key):\n"
            "    return [{'score': bonus, 'size': 3}] * 8",
        ),
    ],
)
def test_async_and_batch_functions_with_their_own_arguments(job, manager, code):
    function = [
        f"custom_reward_function.{s}"
        for s in (f"path={job.write('mine.py', code)}", "name=mine", "reward_kwargs={bonus: 2, api_key: x}")
    ]
    row = job.run(*function, f"reward_model.reward_manager={manager}")[0]
    assert (row["critic/score/mean"], row["reward/size/mean"], row["perf/tokens_computed"]) == (2, 3, 0)
    assert row["rollout/logprob_diff_max"] < 1e-4
    saved = yaml.safe_load((job.folder / "run" / "config.yaml").read_text())
    assert saved["custom_reward_function"]["reward_kwargs"] == {"bonus": 2}


def test_plug_ins_register_a_manager_and_an_estimator(job):
    plugin = job.write(
        "parts.py",
        """
        import torch
        from hpo.trainer.ppo.core_algos import register_adv_est
        from hpo.rewards.managers import register

        @register("counts_calls")
        class CountsCalls:
            def __init__(self, tokenizer, num_examine, compute_score, reward_fn_key, start):
                self.calls = start

            def __call__(self, data, return_dict=False):
                self.calls += 1
                rewards = torch.zeros_like(data.batch["responses"], dtype=torch.float32)
                rewards[:, 0] = self.calls
                return rewards

        @register_adv_est("doubles")
        def doubles(token_level_rewards, response_mask, **kwargs):
            assert set(kwargs) == {"index", "config"} and kwargs["config"].get("gamma") == 1
            return (2 * token_level_rewards.sum(-1, keepdim=True) * response_mask,) * 2
        """,
    )
    parts = ["reward_model.reward_manager=counts_calls", "algorithm.adv_estimator=doubles"]
    metrics = job.run(
        f"plugins={plugin}", *parts, "reward_model.reward_kwargs={start: 10}", "custom_reward_function.path=null"
    )
    assert [row["critic/advantages/mean"] for row in metrics] == [22, 24]
    with pytest.raises(ConfigError, match="Did you mean doubles"):
        job.run(f"plugins={plugin}", "algorithm.adv_estimator=double")


def test_a_manager_may_say_that_it_only_calls_the_function(job):
    plugin = job.write(
        "manager.py",
        """
        import torch
        from hpo.rewards.managers import AbstractRewardManager, register

        @register("by_function_alone")
        class ByFunctionAlone(AbstractRewardManager):
            only_calls_function = True

            def __init__(self, tokenizer, num_examine, compute_score, reward_fn_key):
                pass

            def __call__(self, data, return_dict=False):
                rewards = torch.zeros_like(data.batch["responses"], dtype=torch.float32)
                rewards[:, 0] = 3
                return rewards
        """,
    )
    (row,) = job.run(
        f"plugins={plugin}", "reward_model.reward_manager=by_function_alone", "trainer.total_training_steps=1"
    )
    assert row["critic/score/mean"] == 3


def test_some_failed_rewards_are_left_out_counted_and_shown(job, capsys):
    reward = job.write("flaky.py", "def compute_score(extra_info, **_):\n    return 5 / min(extra_info['index'], 1)")
    row = job.run(f"custom_reward_function.path={reward}", "data.train_batch_size=6")[0]
    assert (row["reward/error_rate"], row["critic/score/min"]) == (pytest.approx(1 / 6), 5)
    assert "ZeroDivisionError" in capsys.readouterr().err
    with pytest.raises(RewardError, match=r"train\.jsonl, line 1"):
        job.run(
            f"custom_reward_function.path={reward}", f"data.val_files={job.data}", "reward_model.max_error_rate=0.1"
        )


@pytest.mark.parametrize(
    ("override", "error", "message"),
    [
        ("custom_reward_function.path=null", DataError, "line 1: There is no default scorer for the data_source 'toy'"),
        ("custom_reward_function.name=compute_scores", ConfigError, "Did you mean compute_score"),
        ("custom_reward_function.reward_kwargs={k: 1}", ConfigError, "unexpected keyword argument 'k'"),
        ("reward_model.reward_manager=batch", ConfigError, "with the keywords data_sources"),
        ("data.max_prompt_length=9", DataError, "line 1: the prompt has"),
        ("data.train_batch_size=7", DataError, "larger than the data set"),
    ],
)
def test_mistakes_stop_the_run_before_it_writes_anything(job, override, error, message):
    with pytest.raises(error, match=message):
        job.run(override)
    assert not (job.folder / "run").exists()


def test_what_would_fail_or_mislead_later_is_said_at_the_start(job, model_folder, tokenizer, capsys):
    with pytest.raises(ConfigError, match=r"trainer\.rollout_data_dir: cannot write"):
        job.run(f"trainer.rollout_data_dir={job.data}")
    other = shutil.copytree(model_folder(), job.folder / "other")
    (other / "tokenizer.json").write_text((other / "tokenizer.json").read_text().replace("<s>", "<t>"))
    with pytest.raises(ConfigError, match="must have the actor's tokenizer"):
        job.run("algorithm.adv_estimator=gae", f"critic.model.path={other}")
    bare = shutil.copytree(model_folder("qwen3"), job.folder / "bare", ignore=shutil.ignore_patterns("tok*", "chat*"))
    with pytest.raises(ConfigError, match="Cannot load the tokenizer"):
        job.run(f"{MODEL}.path={bare}")
    job.run("reward_model.max_concurrency=2", f"{MODEL}.override_config={{attn_implementation: sdpa}}")
    printed = capsys.readouterr().out
    assert "max_concurrency is unused" in printed and "attn_implementation: hpo picks" in printed


def test_a_filter_that_rejects_everything_is_an_error(job):
    reward = job.write("constant.py", "def compute_score(**_):\n    return 1")
    with pytest.raises(HpoError, match="nothing was trained"):
        job.run(
            f"custom_reward_function.path={reward}", "algorithm.filter_groups.enable=true", "trainer.total_epochs=1"
        )


def test_a_row_without_the_ground_truth_that_others_have_is_refused(job):
    write_jsonl(job.data, [*question_rows(2), {"prompt": "No label"}])
    with pytest.raises(DataError, match=r"line 3: reward_model\.ground_truth is missing"):
        job.run()


def test_a_ground_truth_that_no_default_scorer_could_match_is_refused(job):
    write_jsonl(job.data, [{"prompt": "Hi", "data_source": "math", "reward_model": {"ground_truth": ["1"]}}])
    with pytest.raises(DataError, match="line 1: a default scorer needs text or a number"):
        job.run("custom_reward_function.path=null")


def test_a_failing_reward_ends_the_process_with_the_users_traceback_alone(job):
    reward = job.write("broken.py", "def compute_score(**arguments):\n    return arguments['answer']")
    process = job.start(f"custom_reward_function.path={reward}")
    _, errors = process.communicate(timeout=180)
    assert process.returncode == 1
    assert errors.startswith("Error: The reward failed") and errors.endswith("KeyError: 'answer'\n")
    assert 'broken.py", line 2' in errors and len(errors.splitlines()) < 8
    assert job.metrics() == []


def test_an_engine_that_disagrees_with_the_trainer_gets_a_loud_warning(job, capsys):
    job.run(f"{ROLLOUT}.dtype=bf16", name="within")
    assert "WARNING" not in capsys.readouterr().err
    job.run(f"{ROLLOUT}.dtype=bf16", f"{ROLLOUT}.logprob_diff_warning=1e-4")
    errors = capsys.readouterr().err
    assert (errors.count("the engine and the trainer disagree"), errors.count("The likely causes")) == (2, 1)
