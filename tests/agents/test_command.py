"""A program as the agent."""

import json
import os
import signal
import subprocess
import sys
import textwrap

import pytest

from hpo.config import load_config
from hpo.errors import ConfigError
from hpo.plan.agents import agent_obstacles, describe_agent
from tests.support.episodes import AGENT, TURNS, play
from tests.support.runs import REPOSITORY, ROLLOUT, is_running, quick_config, wait_until
from tests.support.vision import image_settings

HEAD = """
import http.client, json, os, pathlib, subprocess, sys, time
row, here = json.load(sys.stdin), pathlib.Path(__file__).parent
def ask():
    address = os.environ["ANTHROPIC_BASE_URL"].removeprefix("http://")
    connection, headers = http.client.HTTPConnection(address), {"x-api-key": os.environ["OPENAI_API_KEY"]}
    connection.request("POST", "/v1/chat/completions", json.dumps({"messages": row["messages"]}), headers)
    return json.load(connection.getresponse())["choices"][0]["message"]["content"]
"""


@pytest.fixture
def command(tmp_path):
    def write(body):
        (tmp_path / "my agent.py").write_text(HEAD + textwrap.dedent(body))
        return f"{AGENT}.command={json.dumps(f'{sys.executable} -S {str(tmp_path / path)!r} $HOME')}"

    path = "my agent.py"
    return write


def test_it_gets_its_row_and_the_sdks_variables_and_its_last_line_is_the_reward(
    tokenizer, command, tmp_path, monkeypatch
):
    body = """
    (here / "seen").write_text(json.dumps([row, dict(os.environ), sys.argv[1:]]))
    print('{"reward": 9}', ask(), '{"reward": 0.5, "acc": true, "steps": 3, "note": "text"}', "", sep="\\r\\n")
    """
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "the user's own")
    (sample,), (request,) = play(tokenizer, None, ["Yes."], command(body), extra_info={"é": float("nan")})
    row, variables, arguments = json.loads((tmp_path / "seen").read_text())
    assert (sample.error, sample.score, sample.extras) == (None, 0.5, {"acc": 1, "steps": 3})
    assert request.prompt_ids is sample.prompt.token_ids and arguments == ["$HOME"]
    assert (row["label"], row["fields"]["extra_info"], type(row["seed"])) == ("12", {"é": None}, int)
    assert variables["OPENAI_BASE_URL"] == variables["OPENAI_API_BASE"] == variables["ANTHROPIC_BASE_URL"] + "/v1"
    assert variables["OPENAI_API_KEY"] == variables["ANTHROPIC_API_KEY"] and "ANTHROPIC_AUTH_TOKEN" not in variables
    assert variables["OPENAI_AGENTS_DISABLE_TRACING"] == "1" and "127.0.0.1" in variables["no_proxy"]


@pytest.mark.parametrize("last", ["'Done.'", "'[1]'", "'{\"steps\": 1}'", "'x' * 3_000_000"])
def test_without_a_reward_the_function_scores(tokenizer, command, last):
    (sample,), _ = play(tokenizer, None, ["Yes."], command(f"ask(); print({last})"))
    assert (sample.error, sample.score) == (None, 7)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "ask(); print('{\"reward\": 1}'); sys.exit('x' * 9000 + os.environ['OPENAI_API_KEY'] + ' broke')",
            "*** broke",
        ),
        ("ask(); os.kill(os.getpid(), 9)", "ended by a signal"),
        ("print('{\"reward\": 1}')", "without asking the model"),
        ("ask(); print(json.dumps({'reward': float('nan')}))", "finite number"),
        ("ask(); print(json.dumps({'reward': '1'}))", "finite number"),
        ("ask(); print({'acc': 1, 'reward': 1})", "is not JSON"),
        ("ask(); print(json.dumps({'reward': 1}, indent=1))", "on one line"),
        ("try:\n while True: ask()\nfinally: os.kill(os.getpid(), 9)", "ended by a signal"),
    ],
)
def test_a_failure_is_a_failed_sample_that_says_why(tokenizer, command, body, message):
    (sample,), _ = play(tokenizer, None, ["Yes."], command(body), f"{TURNS}.max_assistant_turns=2")
    assert message in sample.error and len(sample.error) < 2200


def test_a_rows_images_reach_it_and_come_back_as_they_were(job, command, vision_folder):
    settings = [*image_settings(job, vision_folder()), f"{ROLLOUT}.n=2", "trainer.total_training_steps=1"]
    (served,), (plain,) = job.run(*settings, command("ask()"), name="served"), job.run(*settings, name="plain")
    assert served["reward/error_rate"] == 0 and served["rollout/logprob_diff_max"] < 1e-4
    assert [served[name] for name in ("prompt_length/mean", "critic/score/mean")] == [
        plain[name] for name in ("prompt_length/mean", "critic/score/mean")
    ]


def test_one_that_crashes_on_reaching_a_limit_is_scored_as_it_stands(tokenizer, command):
    (sample,), _ = play(tokenizer, None, ["Yes."], command("while True: ask()"), f"{TURNS}.max_assistant_turns=2")
    assert (sample.error, sample.score, sample.trajectory.limit) == (None, 7, "turns")


@pytest.mark.parametrize("hangs", [False, True])
def test_its_process_group_ends_with_the_episode(tokenizer, command, tmp_path, hangs):
    body = f"""
    (here / "pids").write_text(f"{{os.getpid()}} {{subprocess.Popen(['sleep', '600']).pid}}")
    print("Still here.", file=sys.stderr, flush=True), ask(), time.sleep({600 * hangs})
    """
    (sample,), _ = play(tokenizer, None, ["Yes."], command(body), f"{AGENT}.timeout={2 if hangs else 60}")
    assert ("hung for 2 s" in sample.error and "Still here." in sample.error) if hangs else sample.error is None
    wait_until(lambda: not any(is_running(int(pid)) for pid in (tmp_path / "pids").read_text().split()))


def test_a_process_group_ends_when_its_owner_is_killed():
    code = """if True:
    import time
    from hpo.subprocesses import running
    with running(["sh", "-c", "trap '' TERM HUP; sleep 600 & echo $$ $!; wait"]): time.sleep(600)
    """
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, cwd=REPOSITORY) as owner:
        pids = [*map(int, owner.stdout.readline().split())]
        assert len(pids) == 2 and all(map(is_running, pids))
        os.kill(owner.pid, signal.SIGKILL)
    wait_until(lambda: not any(map(is_running, pids)))


def test_the_cap_holds_inside_a_group_and_waiting_for_it_is_not_hanging(tokenizer, command):
    body = "(here / 'lock').mkdir(); ask(); time.sleep(0.4); (here / 'lock').rmdir()"
    settings = [f"{ROLLOUT}.n=6", f"{AGENT}.max_concurrency=1", f"{AGENT}.timeout=2"]
    samples, _ = play(tokenizer, None, ["Yes."], command(body), *settings)
    assert [sample.error for sample in samples] == [None] * 6


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([f"{AGENT}.command=' '"], "is empty"),
        ([f'{AGENT}.command="a \'b"'], "cannot be split"),
        ([f"{AGENT}.command='a | b'"], "without a shell"),
        ([f"{AGENT}.command=a", f"{AGENT}.name=tool_agent"], "both choose the agent"),
    ],
)
def test_a_command_that_cannot_run_is_refused(overrides, message):
    with pytest.raises(ConfigError, match=message):
        load_config(overrides)


@pytest.mark.parametrize("line", ["node a.js --x=1,2", "'/a b/python' 'c d.py'", r"""python -c 'print("\n")' \\"""])
def test_a_command_line_needs_no_quoting_for_hydra(line):
    assert load_config([f"{AGENT}.command={line}"]).actor_rollout_ref.rollout.agent.command == line


def test_the_plan_shows_the_command_without_its_secrets_and_misses_its_program():
    config = quick_config([f"{AGENT}.command=./no-such-agent --api-key hunter2"])
    assert "the command ./no-such-agent --api-key ***" in next(describe_agent(config))
    assert "there is no program ./no-such-agent" in next(agent_obstacles(config))
