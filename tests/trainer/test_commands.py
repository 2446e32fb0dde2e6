"""Sweeps, `hpo eval` and `hpo.train`."""

import threading

import numpy as np
import pandas as pd
import pytest

import hpo
from hpo import cli
from hpo.errors import ConfigError, RewardError
from hpo.trainer.validation_metrics import interval
from tests.support.runs import ACTOR, MODEL, ROLLOUT, read_jsonl, without_timing

ONE_STEP = "trainer.total_training_steps=1"


def test_each_run_of_a_sweep_has_its_own_directory_and_equals_that_run_alone(job, capsys):
    broken, samples = job.write("broken.py", "1 / 0"), f"trainer.rollout_data_dir={job.folder}/samples"
    rewards = f"custom_reward_function.path='{broken}','{job.folder}/reward.py'"
    with pytest.raises(SystemExit, match="1"):
        cli.main(["train", "-m", *job.arguments(ONE_STEP, samples, rewards, "trainer.seed=range(1,3)")])
    assert "2 of 4 runs failed" in capsys.readouterr().err
    first, second = sorted(path.parent for path in job.folder.glob("run/*/metrics.jsonl"))
    assert first.name.endswith("reward.py_seed-1") and (job.folder / "samples" / second.name / "1.jsonl").is_file()
    alone = job.run(ONE_STEP, "trainer.seed=2", name="alone")
    assert without_timing(job.metrics(second)) == without_timing(alone) != without_timing(job.metrics(first))
    assert '"seeds":[[0,1]]' in (job.folder / "run/comparison.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["trainer.seed=1,2"], "add --multirun"),
        (["--multirun", f"{ACTOR}.ppo_epochs=1,0"], "ppo_epochs=0 must be at least 1"),
        (["--multirun", f"{ACTOR}.optim.lr=interval(0,1)"], "must list its values"),
    ],
)
def test_a_sweep_with_a_fault_starts_no_run(job, capsys, arguments, message):
    with pytest.raises(SystemExit, match="1"):
        cli.main(["train", *job.arguments(*arguments)])
    assert message in capsys.readouterr().err and not (job.folder / "run").exists()


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_eval_scores_a_checkpoint_and_an_export_as_their_run_did_and_leaves_its_metrics(job, capsys, lora_rank):
    sampling = [f"{ROLLOUT}.val_kwargs.{each}" for each in ("n=2", "do_sample=true", "temperature=1")]
    settings = [f"data.val_files={job.data}", "trainer.test_freq=1", "trainer.save_freq=1", ONE_STEP]
    logged = job.run(*settings, *sampling, f"{MODEL}.lora_rank={lora_rank}", "trainer.val_before_train=false")
    for target, name in (("run", "global_step_1"), ("run/final", "final")):
        cli.main(["eval", str(job.folder / target)])
        (row,), mean = job.metrics(f"run/eval/{name}"), "toy/reward/mean@2"
        assert row[f"val-core/{mean}"] == pytest.approx(logged[0][f"val-core/{mean}"])
        low, high = row[f"val-aux/{mean}/ci_low"], row[f"val-aux/{mean}/ci_high"]
        assert low < row[f"val-core/{mean}"] < high and f"{low:.3f} to {high:.3f}" in capsys.readouterr().out
    assert job.metrics() == logged


def test_eval_takes_neither_a_stale_checkpoint_nor_one_in_place_of_a_named_model(job, model_folder):
    job.run(ONE_STEP, "trainer.save_freq=1")
    job.run()
    validation = [f"data.val_files={job.data}", "data.val_max_samples=1"]
    cli.main(["eval", str(job.folder / "run"), *validation])
    cli.main(["eval", str(job.folder / "run/global_step_1"), f"{MODEL}.path={model_folder()}", *validation])
    folders = [*job.folder.glob("run/eval/*")]
    assert "final" in {each.name for each in folders} and [job.metrics(each)[0]["step"] for each in folders] == [0, 0]


def test_eval_of_a_plain_model_samples_when_it_is_asked_for_several(job, model_folder, monkeypatch):
    monkeypatch.chdir(job.folder)
    cli.main(["eval", str(model_folder()), "-n", "4", *job.base, f"data.val_files={job.data}"])
    ((row,),) = map(read_jsonl, job.folder.glob("evaluations/*/metrics.jsonl"))
    assert row["val-aux/toy/reward/std@4"] > 0 and "val-aux/toy/reward/pass@4/ci_high" in row


def test_intervals_have_their_textbook_values_and_cover_the_mean():
    assert interval([0] * 10, 0.95) == pytest.approx((0, 0.2775), abs=1e-4)
    assert interval([1] * 8 + [0] * 2, 0.95) == pytest.approx((0.4902, 0.9433), abs=1e-4)
    values = np.random.default_rng(0).normal(size=400)
    assert interval(values, 0.95) == pytest.approx(
        values.mean() + np.array([-1.96, 1.96]) * values.std() / 20, abs=0.01
    )


@pytest.fixture
def settings(job):
    kept = [each for each in job.arguments(ONE_STEP) if not each.startswith(("data.train_files", "custom_reward"))]
    return kept, {"data": {"prompt_key": "question", "label_key": "answer"}, "trainer.experiment_name": "it's a,b=[c]"}


def test_train_takes_rows_and_a_reward_from_a_cell_and_the_cell_can_run_again(job, settings):
    rows = [{"question": f"Why {n}?", "answer": np.int64(n)} for n in (1, 3)]
    cell = "import math\ndef reward(ground_truth, **_):\n    return math.sqrt(SCALE) * ground_truth"
    for scale, given in ((4, rows), (100, pd.DataFrame(rows))):
        exec(cell, names := {"SCALE": scale, "__name__": "__main__"})
        last = hpo.train(
            *settings, {"trainer.test_freq": 1}, train_rows=given, val_rows=rows[:1], reward=names["reward"]
        )
        assert (last["critic/score/mean"], last["val-core/unknown/reward/mean@1"]) == (2 * scale**0.5, scale**0.5)
    assert rows[0].keys() == {"question", "answer"} and "it's a,b=[c]" in (job.folder / "run/config.yaml").read_text()


def test_only_a_plain_reward_function_has_to_be_copied_to_another_process(settings):
    rows, lock = [{"question": "Why?", "answer": 1}] * 2, threading.Lock()

    async def in_this_process(**_):
        return float(lock.locked())

    assert hpo.train(*settings, train_rows=rows, reward=in_this_process)["critic/score/mean"] == 0
    with pytest.raises(RewardError, match="could not be pickled"):
        hpo.train(*settings, train_rows=rows, reward=lambda **_: float(lock.locked()))
    with pytest.raises(ConfigError, match=r"set data\.train_files"):
        hpo.train(*settings, train_rows="rows.jsonl")
