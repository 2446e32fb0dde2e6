"""Whole training runs, in this process or in their own."""

import json
import re
import resource
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager
from functools import reduce
from pathlib import Path

import psutil
import pytest
import yaml
from safetensors.torch import load_file

from hpo.config import Config
from hpo.config.validation import validate
from hpo.trainer.main_ppo import run_ppo

REPOSITORY = Path(__file__).parents[2]
MAIN = [sys.executable, "-m", "hpo.trainer.main_ppo"]
ACTOR, MODEL = "actor_rollout_ref.actor", "actor_rollout_ref.model"
ROLLOUT = "actor_rollout_ref.rollout"
LOWER_CASE_REWARD = """
def compute_score(data_source, solution_str, ground_truth, extra_info):
    return sum("a" <= letter <= "z" for letter in solution_str) / 8
"""
_PROBE = "unshare --map-root-user --net --pid --fork --mount-proc ip link add one type veth peer name two"
needs_namespaces = pytest.mark.skipif(
    subprocess.run(_PROBE, shell=True, capture_output=True).returncode != 0,
    reason="needs network namespaces, `unshare` and `ip`",
)


def quick_config(overrides, schema=Config):
    """What `load_config` gives for plain overrides, without the half second that Hydra takes."""
    config = schema()
    for override in overrides:
        name, _, text = override.partition("=")
        *parents, leaf = name.split(".")
        section, value = reduce(getattr, parents, config), yaml.safe_load(text)
        if isinstance(value, str) and re.fullmatch(r"[0-9]e-?[0-9]+", value):
            value = float(value)
        is_list = isinstance(getattr(section, leaf), list)
        setattr(section, leaf, [value] if is_list and not isinstance(value, list) else value)
    validate(config)
    return config


def question_rows(count):
    return [
        {
            "data_source": "toy",
            "prompt": [{"role": "user", "content": f"Question {number}{'?' * (number % 4)}"}],
            "reward_model": {"ground_truth": str(number)},
            "extra_info": {"index": number},
        }
        for number in range(count)
    ]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def without_timing(metrics):
    clocked = ("timing_s/", "perf/mfu", "train/mfu", "perf/throughput", "perf/time_per_step")
    return [{name: value for name, value in row.items() if not name.startswith(clocked)} for row in metrics]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)


@contextmanager
def disk_full_at(size):
    """The system then writes what fits into a file, and refuses the rest."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Job:
    def __init__(self, folder, model):
        self.folder = folder
        self.data = write_jsonl(folder / "train.jsonl", question_rows(6))
        self.base = [
            f"data.train_files={self.data}",
            "data.train_batch_size=2",
            "data.max_prompt_length=48",
            "data.max_response_length=8",
            f"{MODEL}.path={model}",
            f"{ROLLOUT}.n=4",
            f"{ACTOR}.optim.lr=1e-3",
            "algorithm.adv_estimator=grpo",
            f"custom_reward_function.path={self.write('reward.py', LOWER_CASE_REWARD)}",
            "trainer.total_training_steps=2",
            "trainer.device=cpu",
        ]

    def write(self, name, text):
        (self.folder / name).write_text(textwrap.dedent(text))
        return self.folder / name

    def arguments(self, *overrides, name="run"):
        return [*self.base, f"trainer.default_local_dir={self.folder / name}", *overrides]

    def run(self, *overrides, name="run"):
        run_ppo(quick_config(self.arguments(*overrides, name=name)))
        return self.metrics(name)

    def start(self, *overrides, name="run"):
        command = [*MAIN, *self.arguments(*overrides, name=name)]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, cwd=REPOSITORY)

    def metrics(self, name="run"):
        return read_jsonl(self.folder / name / "metrics.jsonl")

    def weights(self, name="run"):
        return load_file(self.folder / name / "final" / "model.safetensors")

    def has_same_weights(self, one, other):
        ours, theirs = self.weights(one), self.weights(other)
        return ours.keys() == theirs.keys() and all(ours[key].equal(theirs[key]) for key in ours)
