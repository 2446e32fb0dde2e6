"""The benchmarks still run, at a toy size. Nothing here is timed."""

import runpy
import sys

import pytest

from tests.support.runs import REPOSITORY


@pytest.fixture(autouse=True)
def _as_scripts(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY / "benchmarks")


def load(name):
    return runpy.run_path(str(REPOSITORY / "benchmarks" / name))


def test_the_gpu_script_needs_no_ray(monkeypatch, capsys):
    for name in ("ray", "hpo.single_controller.ray", "hpo.trainer.ray_launcher"):
        monkeypatch.setitem(sys.modules, name, None)
    load("gpu.py")["main"](["--toy"])
    output = capsys.readouterr().out
    assert output.count("row tokens/s, MFU") == 6 and "Decoding 16" in output


def test_the_gpu_script_starts_nothing_after_its_time(capsys):
    load("gpu.py")["main"](["--toy", "--seconds", "0"])
    assert "toy: left out for time" in capsys.readouterr().out


@pytest.mark.slow
def test_a_random_model_learns_to_repeat_a_word_and_the_script_fails_if_it_does_not(capsys):
    main = load("learning.py")["main"]
    main(["--toy"])
    assert "The reward rose" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="did not learn"):
        main(["--toy", "actor_rollout_ref.actor.optim.lr=0", "trainer.total_training_steps=3"])


def test_the_controller_runs_a_step_without_a_model(model_folder):
    script = load("controller.py")
    for estimator, turns in (("grpo", 1), ("gae", 3)):
        settings = [f"algorithm.adv_estimator={estimator}", "data.truncation=left"]
        line = script["one_step"](16, 50, 2000, settings, turns, str(model_folder()))
        assert line.startswith(f"16 samples of {turns} turns")
    assert script["planning"](64, 4).startswith("Planning 64")


def test_the_endpoint_holds_its_episodes_at_once(model_folder):
    assert load("endpoint.py")["measure"](20, 3, str(model_folder())).startswith("20 episodes of 3 calls: 0 lost")


def test_the_trees_benchmark_compares_each_workload_with_separate_rows(model_folder, capsys):
    load("prefix_tree.py")["main"](["--model", str(model_folder()), "--repeats", "1"])
    lines = capsys.readouterr().out.splitlines()
    assert [line.partition(":")[0] for line in lines] == ["system-prompt", "multi-turn", "nothing-shared"]
    assert "912 tokens" in lines[0] and "5,568 tokens" in lines[0]


def test_the_images_benchmark_compares_with_separate_rows(vision_folder, capsys):
    load("images.py")["main"](["--model", str(vision_folder()), "--side", "16"])
    shared, separate = (
        int(line.split(": ")[1].split()[0].replace(",", "")) for line in capsys.readouterr().out.splitlines()
    )
    assert separate - 8 * 32 >= 8 * (shared - 8 * 32) > 0


@pytest.mark.slow
def test_the_sft_benchmark_gives_both_libraries_the_same_work(model_folder, capsys):
    load("sft.py")["main"](["--model", str(model_folder()), "--system", "8", "--rows", "2", "--micro-batches", "1"])
    theirs, ours = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()[-2:])
    assert ours == pytest.approx(theirs, rel=0.02)  # TRL also trains the newline after the end token.
