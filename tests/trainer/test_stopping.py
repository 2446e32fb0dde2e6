"""Jobs that are killed, or asked to stop."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from hpo.errors import ConfigError, Interrupted
from hpo.trainer import stopping
from hpo.trainer.collector import Collector
from hpo.trainer.learner import Learner
from hpo.trainer.validation import Validator
from tests.support.runs import LOWER_CASE_REWARD, MAIN, REPOSITORY, is_running, wait_until, without_timing

STEPS = "trainer.total_training_steps=4"


@pytest.mark.slow
def test_a_job_that_is_killed_at_random_moments_ends_as_the_unbroken_one(job):
    settings = ["trainer.total_training_steps=20", "trainer.save_freq=1", "trainer.max_actor_ckpt_to_keep=1"]
    settings += [f"data.val_files={job.data}", "trainer.test_freq=3"]
    command = [sys.executable, "-u", "-m", "tests.trainer.killer", "0", "12", *job.arguments(*settings)]
    tries = subprocess.run(command, capture_output=True, text=True, cwd=REPOSITORY, timeout=600)
    assert tries.returncode == 0, tries.stderr
    kills = [line for line in tries.stdout.splitlines() if "KILLED" in line]
    assert len(kills) >= 9 and any("by the clock" in kill for kill in kills)
    assert sum("/.global_step" in kill for kill in kills) >= 3  # In the middle of a save.
    assert "damaged" not in tries.stderr
    assert len(set(re.findall(r"Resuming from \S+", tries.stdout))) >= 3
    with (job.folder / "run" / "metrics.jsonl").open("a") as file:
        file.write('{"step": 21, "half a li')
    assert without_timing(job.run(*settings)) == without_timing(job.run(*settings, name="unbroken"))
    assert job.has_same_weights("run", "unbroken")
    left = [path.name for path in (job.folder / "run").iterdir() if "global_step" in path.name]
    assert left == ["global_step_20"]


def signal_on_call(patch, owner, name, number, times=1):
    original, calls = getattr(owner, name), []

    def signalling(*arguments, **named):
        calls.append(1)
        for _ in range(times * (len(calls) == number)):
            signal.raise_signal(signal.SIGTERM)
        return original(*arguments, **named)

    patch.setattr(owner, name, signalling)


@pytest.mark.parametrize(
    ("owner", "name", "call", "saved"),
    [(Collector, "collect", 2, 1), (Learner, "update", 3, 3), (Validator, "validate", 3, 4)],
    ids=["while generating", "while updating", "in the last validation"],
)
def test_a_stop_saves_the_last_whole_step_and_the_run_goes_on_as_if_unbroken(job, owner, name, call, saved):
    settings = [STEPS, f"data.val_files={job.data}", "trainer.test_freq=2", "algorithm.filter_groups.enable=true"]
    handler = signal.getsignal(signal.SIGTERM)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Interrupted):
        signal_on_call(patch, owner, name, call, times=2)  # The second is a wrapper's echo.
        job.run(*settings)
    assert signal.getsignal(signal.SIGTERM) == handler
    assert [path.name for path in (job.folder / "run").glob("global_step_*")] == [f"global_step_{saved}"]
    assert without_timing(job.run(*settings)) == without_timing(job.run(*settings, name="unbroken"))
    assert job.has_same_weights("run", "unbroken")


def test_a_second_signal_stops_at_once(job, monkeypatch):
    monkeypatch.setattr(stopping, "_ECHO_SECONDS", 0)
    signal_on_call(monkeypatch, Learner, "update", 2, times=2)
    with pytest.raises(Interrupted):
        job.run(STEPS)
    assert len(job.metrics()) == 1 and not list((job.folder / "run").glob("global_step_*"))


HANGS_IN_STEP_2 = """
import pathlib, subprocess
plain = compute_score

def compute_score(**sample):
    folder = pathlib.Path(__file__).parent
    if (folder / "run" / "metrics.jsonl").read_text():
        child = subprocess.Popen(["sleep", "300"])
        (folder / f"{child.pid}.pid").touch()
        child.wait()
    return plain(**sample)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "launcher"), [(signal.SIGTERM, "inline"), (signal.SIGINT, "ray")], ids=["SIGTERM", "Ctrl-C on Ray"]
)
def test_a_signal_saves_and_leaves_no_process(job, number, launcher):
    reward = job.write("hangs.py", LOWER_CASE_REWARD + HANGS_IN_STEP_2.replace("__file__", repr(str(job.data))))
    arguments = job.arguments(f"custom_reward_function.path={reward}", f"trainer.launcher={launcher}")
    pipe = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([*MAIN, *arguments], **pipe, cwd=REPOSITORY, start_new_session=True) as process:
        try:
            wait_until(lambda: any(job.folder.glob("*.pid")) or process.poll() is not None, 300)
            with pytest.raises(ConfigError, match="Another job is running"):
                job.run()
            family = [child.pid for child in psutil.Process(process.pid).children(recursive=True)]
            process.stdout.close()  # As when Ctrl-C ends `| tee log` too.
            os.killpg(process.pid, number)
            assert process.wait(120) == 128 + number
        finally:
            process.kill()
    assert {int(path.stem) for path in job.folder.glob("*.pid")} & set(family)
    wait_until(lambda: not any(map(is_running, family)), 20)
    assert Path(job.folder, "run", "latest_checkpointed_iteration.txt").read_text() == "1"
    assert [row["step"] for row in job.run()] == [1, 2]
