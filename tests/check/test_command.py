"""What a user of `hpo check` sees: its lines, its exit status and its report."""

import json
import os
import re
import subprocess
import sys

import pytest

from hpo.check import command
from hpo.check.catalogue import CHECKS
from hpo.check.results import measured
from hpo.cli import main
from hpo.errors import WorkerError
from tests.support.runs import MODEL, ROLLOUT


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    """Runs the command without its child processes. Returns its status, its output and its report."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(command, "isolated", lambda function, *_: function())

    def run(*arguments):
        status = 0
        try:
            main(["check", "trainer.device=cpu", *arguments])
        except SystemExit as ending:
            status = ending.code
        report, output = tmp_path / "hpo-check.json", capsys.readouterr()
        assert set(tmp_path.iterdir()) <= {report}
        return status, output.out + output.err, report.exists() and json.loads(report.read_text())

    return run


@pytest.mark.slow
def test_with_no_arguments_it_passes_without_network_ray_or_data(tmp_path):
    (tmp_path / "ray.py").write_text("raise ImportError('There is no Ray here.')")
    variables = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, "-m", "hpo", "check"], cwd=tmp_path, env=variables, capture_output=True)
    output = done.stdout.decode()
    assert done.returncode == 0 and not done.stderr, output + done.stderr.decode()
    for name in ("attention", "gradient", "fsdp", "engine", "engine's update", "checkpoint", "memory"):
        assert re.search(rf"^ok +{name}: .*\d.* \(bound [\d.e-]+( GiB)?\)$", output, re.MULTILINE)
    assert re.search(r"^skipped +ipc: it needs a GPU, and none was found$", output, re.MULTILINE)
    report = json.loads((tmp_path / "hpo-check.json").read_text())
    assert [entry["name"] for entry in report["checks"]] == [check.name for check in CHECKS]


def test_a_launch_scripts_keys_are_taken_and_its_data_and_secrets_are_left_alone(check, model_folder, monkeypatch):
    monkeypatch.setenv("NCCL_DEBUG", "WARN")
    job = ["data.train_files=/no/such.parquet", "trainer.logger=wandb", "custom_reward_function.path=/no/such.py"]
    job += ["+custom_reward_function.reward_kwargs.api_key=hunter2"]
    job += ["+custom_reward_function.reward_kwargs.judge={accessToken: hunter2, headers: [[Cookie, hunter2]]}"]
    job += ["+custom_reward_function.reward_kwargs.url='https://judge.invalid?key=hunter2'"]
    job += [f"{MODEL}.path={model_folder('qwen2')}", f"+{MODEL}.override_config.sliding_window=9"]
    status, output, report = check(*job, "--only", "attention", "data.max_prompt_length=30")
    assert status == 0 and "30 + 512 tokens, with heads of 8 and a window of 9" in output
    assert "3 passed, 0 failed, 1 skipped" in output
    assert "hunter2" not in json.dumps(report) and "NCCL_DEBUG=WARN" in report["environment"]
    assert report["model"]["model_type"] == "qwen2" and report["versions"]["torch"]
    assert 0 < report["checks"][-1]["results"][0]["figure"] < report["checks"][-1]["results"][0]["bound"]


def test_a_crash_fails_its_own_check_and_the_next_still_runs(check, monkeypatch):
    def crashing_first(function, seconds, log):
        if function.args[0].name == "versions":
            log.write(b"Its last words \xff")
            yield measured("versions", "so far {}", float("nan"), 1, "Mend it.\x1b[2J")
            raise WorkerError(f"It did not end within {seconds:g} s.")
        yield from function()

    monkeypatch.setattr(command, "isolated", crashing_first)
    status, output, report = check("--only=versions", "--only=layout", "--timeout=7")
    assert status == 1 and "\x1b" not in output and "1 passed, 2 failed" in output
    assert "FAILED   versions: It did not end within 7 s.\n         Install hpo again.\nok       layout" in output
    assert report["checks"][0]["log"].startswith("Its last words") and not report["checks"][0]["results"][0]["figure"]


def test_a_model_that_cannot_be_read_fails_and_the_checks_that_need_it_say_so(check):
    status, output, _ = check(f"{MODEL}.path=/no/such/model")
    assert status == 1 and "/no/such/model is not a folder with a config.json" in output and "Traceback" not in output
    assert "skipped  gradient: the model check failed" in output


def test_router_replay_needs_the_users_model(check):
    status, output, _ = check("actor_rollout_ref.actor.router_replay.mode=R2")
    assert status == 1 and "needs a mixture of experts in actor_rollout_ref.model.path" in output
    assert "skipped  gradient: the model check failed" in output


def test_an_engine_that_is_not_installed_fails_with_the_command_that_installs_it(check, model_folder, monkeypatch):
    monkeypatch.setattr("hpo.plan.layout.is_installed", lambda engine: False)
    status, output, _ = check(
        f"{MODEL}.path={model_folder()}", f"{ROLLOUT}.name=vllm", "--only=layout", "--only=engine"
    )
    assert status == 1 and re.search(r"FAILED +layout: .*pip install '\.\[vllm\]'", output)
    assert "skipped  engine: " in output


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("trainer.devise=cpu", "Did you mean trainer.device?"),
        ("--out=run/metrics.jsonl", "ends in .json"),
        ("--out=/dev/null/report.json", "Cannot write the report"),
        ("trainer.default_local_dir=/dev/null/run", "nothing can be written to /dev/null/run"),
        ("--timeout=nan", "above 0"),
        ("--only=gradients", "invalid choice"),
    ],
)
def test_bad_arguments_are_refused_before_any_check(check, argument, message):
    status, output, report = check(argument)
    assert status and message in output and "versions:" not in output and not report
