"""The tutorials, run as they are written but on the tiny model and for one step."""

import os
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest

from hpo import cli
from tests.support.runs import MODEL, REPOSITORY, ROLLOUT, read_jsonl


@pytest.fixture
def follow(tmp_path, model_folder, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")

    def run(page, *for_training):
        text = (REPOSITORY / "docs/tutorials" / page).read_text().replace("\\\n", " ")
        for name, code in re.findall(r"(?s)```python\n# (\S+)\n(.*?)```", text):
            Path(name).write_text(code)
        for program, *arguments in map(shlex.split, re.findall("^(?:hpo|python) .*", text, re.M)):
            if program == "python":
                runpy.run_path(*arguments)
                continue
            small = ["trainer.total_training_steps=1"] * (arguments[0] in ("sft", "train"))
            small += [f"model.path={model_folder()}"] if arguments[0] == "sft" else []
            small += [f"{MODEL}.path={model_folder()}"] if "quickstart" in arguments else []
            small += ["data.max_prompt_length=256", *for_training] if arguments[0] == "train" else []
            cli.main([*arguments, *small])

    return run


def test_from_sft_through_rl_to_evaluation(follow):
    follow("own-task.md", "data.val_max_samples=2")
    for folder in ("rl/eval/final", "before"):
        assert "val-aux/unknown/acc/pass@4/ci_high" in read_jsonl(Path("runs", folder, "metrics.jsonl"))[0]
    assert "path: runs/sft/final" in Path("runs/before/config.yaml").read_text()


def test_training_an_existing_agent(follow):
    follow("existing-agent.md", "data.train_batch_size=1", f"{ROLLOUT}.n=2", "data.val_files=[]")
    (row,) = read_jsonl(Path("runs/agent/metrics.jsonl"))
    assert (row["episode/turns/mean"], row["reward/error_rate"]) == (2, 0) and "reward/changed/mean" in row


def test_a_new_estimator_over_seeds(follow):
    follow("new-estimator.md", "data.train_batch_size=1", "data.val_files=[]")
    assert Path("runs/adv_estimator-grpo_seed-1/final").is_dir()
    assert '"seeds":[[0,1],[2,3]]' in Path("runs/comparison.html").read_text()
