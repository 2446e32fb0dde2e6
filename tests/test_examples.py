"""The examples and the manual's commands, run as they are written but on the tiny model."""

import os
import re
import shlex
import subprocess
import sys

import pytest

from hpo.config.key_reference import key_reference
from hpo.trainer.main_ppo import main
from tests.support import episodes
from tests.support.runs import MODEL, REPOSITORY, read_jsonl, write_jsonl

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]


def training_commands(path):
    text = path.read_text().replace("\\\n", " ")
    return [
        shlex.split(rest, comments=True) for rest in re.findall(r"^ *python -m hpo\.trainer\.main_ppo (.*)", text, re.M)
    ]


@pytest.fixture
def small(tmp_path, model_folder, monkeypatch):
    monkeypatch.chdir(REPOSITORY)
    return [f"{MODEL}.path={model_folder()}", "trainer.total_training_steps=1", f"trainer.default_local_dir={tmp_path}"]


def test_the_quickstart_with_the_reward_function(small, tmp_path):
    (arguments,) = training_commands(REPOSITORY / "examples/reward_function.py")
    main([*arguments, *small])
    before, step = read_jsonl(tmp_path / "metrics.jsonl")
    assert "val-core/hpo/addition/acc/mean@1" in before and step["critic/score/max"] > 0


def test_the_quickstart_with_the_reward_manager(small, tmp_path):
    (arguments,) = training_commands(REPOSITORY / "examples/reward_manager.py")
    main([*arguments, *small])
    step = read_jsonl(tmp_path / "metrics.jsonl")[1]
    assert step["reward/length_cost/mean"] == pytest.approx(0.02 * step["response_length/mean"])
    assert step["critic/score/min"] == pytest.approx(-0.02 * 12)


@pytest.mark.parametrize("example", ["guess", "second_look"])
def test_the_example_agents(small, tmp_path, example):
    (arguments,) = training_commands(REPOSITORY / f"examples/agents/{example}.py")
    main([*arguments, *small])
    step = read_jsonl(tmp_path / "metrics.jsonl")[1]
    assert step["episode/turns/max"] > 1 and step["reward/error_rate"] == 0 and step["rollout/logprob_diff_max"] < 1e-4


def test_the_manuals_environment_and_agent(tokenizer, tmp_path):
    scores = []
    for number, code in enumerate(re.findall(r"(?s)```python\n(.*?)```", (REPOSITORY / "docs/agents.md").read_text())):
        (path := tmp_path / f"{number}.py").write_text(code)
        (sample,), _ = episodes.play(tokenizer, None, ["no", "123456789"], f"{episodes.AGENT}.path={path}")
        scores.append((sample.score, len(sample.trajectory.turns)))
    assert scores == [(1, 2), (1, 2)]


def test_gsm8k_is_prepared_and_trained_on(small, tmp_path):
    rows = [{"question": f"What is {n} thousand?", "answer": f"Count.\n#### {n},000"} for n in range(1, 5)]
    for split in ("train", "test"):
        write_jsonl(tmp_path / f"{split}.jsonl", rows)
    subprocess.run([sys.executable, "examples/gsm8k/prepare.py", tmp_path / "data", "--source", tmp_path], check=True)
    environment = os.environ | {"DATA": str(tmp_path / "data"), "PYTHON": sys.executable}
    overrides = [*small, "data.max_response_length=8", f"trainer.rollout_data_dir={tmp_path}"]
    subprocess.run(["examples/gsm8k/train.sh", *overrides], env=environment, check=True)
    assert {sample["gts"] for sample in read_jsonl(tmp_path / "1.jsonl")} == {"1000", "2000", "3000", "4000"}
    assert (tmp_path / "global_step_1").is_dir()


def test_the_manuals_commands_are_accepted(capsys):
    commands = [arguments for page in PAGES for arguments in training_commands(page)]
    for arguments in commands:
        main([*arguments, "trainer.dry_run=true"])
    assert capsys.readouterr().out.count("Fast paths") == len(commands) > 0


def test_the_manual_lists_the_schemas_keys():
    assert (REPOSITORY / "docs/keys.md").read_text().endswith(key_reference() + "\n"), "run: make docs"
