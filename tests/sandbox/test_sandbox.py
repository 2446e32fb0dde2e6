"""The model's programs, on this machine and on a stand-in for a Sandbox Fusion server."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from hpo.config import load_config
from hpo.errors import ConfigError, DataError
from hpo.rewards.scorers import default_compute_score
from hpo.rewards.setup import start_reward_function
from hpo.sandbox import Sandbox, SandboxError, fusion
from tests.support.episodes import TURNS, play
from tests.support.runs import is_running, question_rows, wait_until, write_jsonl

LOCAL = Sandbox(local=True, memory_limit_mb=256, output_limit_mb=0.1)
SUMS = {"inputs": ["1 2\n", "5 5\n", ["0 0"], "2 2\r\n"], "outputs": ["3\n", "10 \r\n", ["0"], "5"]}


@pytest.fixture
def server(monkeypatch):
    """It runs programs with the local runner, unless `answers` has a status and a body for it to give."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            served.requests.append(request := json.loads(self.rfile.read(int(self.headers["content-length"]))))
            status, body = served.answers.pop(0) if served.answers else (200, self.run(request))
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def run(self, request):
            result = Sandbox(local=True, timeout=request["run_timeout"]).run(request["code"], request["stdin"])
            state = "TimeLimitExceeded" if result.outcome == "time limit" else "Finished"
            run = {"status": state, "return_code": int(result.outcome != "success"), **result._asdict()}
            return {"status": "Failed" if run["return_code"] else "Success", "run_result": run}

        def log_message(self, *_):
            pass

    monkeypatch.setattr(fusion, "_WAITS", (0, 0, 0))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as served:
        served.requests, served.answers, served.url = [], [], f"http://127.0.0.1:{served.server_port}/run_code"
        threading.Thread(target=served.serve_forever, args=(0.01,), daemon=True).start()
        yield served
        served.shutdown()


def score(code, truth, sandbox=LOCAL):
    return default_compute_score(
        "taco", f"<think>```python\n1/0\n```</think>So:\n```python\n{code}\n```", truth, None, sandbox
    )


def test_a_program_has_its_input_an_empty_folder_and_none_of_the_runs_variables(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "secret")
    result = LOCAL.run("import os\nprint(input(), os.listdir(), os.getenv('HF_TOKEN'), os.getcwd())", "é\n")
    *shown, folder = result.stdout.split()
    assert (shown, result.outcome) == (["é", "['main.py']", "None"], "success") and not Path(folder).exists()
    assert LOCAL.run("1 / 0") == LOCAL.run("1 / 0")


@pytest.mark.parametrize(
    ("code", "outcome", "shown"),
    [
        ("bytearray(300 << 20)", "error", "MemoryError"),
        ("while True: print('x' * 1000)", "output limit", ""),
        ("open('f', 'w').write('x' * 200_000)", "error", "File too large"),
        ("import os; os.abort()", "error", "ended by a signal"),
    ],
)
def test_the_limits_on_memory_and_output(code, outcome, shown):
    result = LOCAL.run(code)
    assert result.outcome == outcome and shown in result.stderr and len(result.stdout) < 110_000


def test_the_time_limit_ends_all_of_a_programs_processes():
    code = "import subprocess, time\nprint(subprocess.Popen(['sleep', '600']).pid)\ntime.sleep(600)"
    result = Sandbox(local=True, timeout=1.5).run(code)
    assert result.outcome == "time limit"
    wait_until(lambda: not is_running(int(result.stdout)))


def test_nothing_runs_until_a_place_is_chosen(tokenizer, job):
    with pytest.raises(ConfigError, match=r"sandbox\.local=true"):
        play(tokenizer, None, ["x"], f"{TURNS}.tools=hpo.tools.python")
    rows = [
        row | {"data_source": "apps", "reward_model": {"ground_truth": json.dumps(SUMS)}} for row in question_rows(2)
    ]
    write_jsonl(job.data, rows)
    with pytest.raises(DataError, match=r"line 1.*sandbox\.url"):
        job.run("custom_reward_function.path=null")
    with pytest.raises(ConfigError, match="Python cannot start"):
        Sandbox(local=True, memory_limit_mb=1).run("")


@pytest.mark.parametrize("is_local", [True, False])
def test_the_tool(tokenizer, server, is_local):
    calls = [
        f"<tool_call>{json.dumps({'name': 'python', 'arguments': {'code': code}})}</tool_call>"
        for code in ("print(3 * 4)", "x", "1")
    ]
    place = "sandbox.local=true" if is_local else f"sandbox.url={server.url}"
    (sample,), _ = play(tokenizer, None, [*calls, "12"], f"{TURNS}.tools=hpo.tools.python", place)
    printed, error, silent = [each["content"] for each in sample.trajectory.info["messages"] if each["role"] == "tool"]
    assert (printed, silent) == ("12", "The program printed nothing.") and "NameError" in error
    assert len(server.requests) == (0 if is_local else 3)


def test_a_score_is_the_share_of_cases_passed_wherever_they_run(server):
    for sandbox in (LOCAL, Sandbox(url=server.url, timeout=5, memory_limit_mb=300)):
        assert score("print(sum(map(int, input().split())))", json.dumps(SUMS), sandbox) == 0.75
    assert {(each["language"], each["run_timeout"], each["memory_limit_MB"]) for each in server.requests} == {
        ("python", 5, 300)
    }
    assert default_compute_score("taco", "print(3)", SUMS, None, LOCAL) == 0
    assert score("print(3); raise ValueError", SUMS) == 0
    assert score("print(1)", {"inputs": [""] * 12, "outputs": ["1"] * 10 + ["2"] * 2}) == 1


@pytest.mark.parametrize(
    ("code", "share"),
    [
        ("def add(a, b):\n    print('noise')\n    return a + b\nif __name__ == '__main__': input()", 1),
        ("from __future__ import annotations\nclass Solution:\n    def add(self, a: List, b): return a + b", 1),
        ("def add(a, b): return 3", 0.5),
        ("print(3); exit()", 0),
    ],
)
def test_a_function_is_called_and_exiting_early_passes_nothing(code, share):
    assert score(code, {"fn_name": "add", "inputs": [[1, 2], '"a"\n"b"'], "outputs": [[3], '"ab"']}) == share
    if "Solution" not in code:
        assert score(code, {"assert_case": ["assert add(1, 2) == 3", "assert add(2, 2) == 4"]}) == share


def test_a_method_may_have_a_librarys_name_and_a_program_in_open_reasoning_does_not_count():
    code = "from __future__ import annotations\nimport dataclasses\n@dataclasses.dataclass\nclass Solution:\n"
    code += "    step: int = 1\n    def count(self, a): return a + self.step"
    truth = {"fn_name": "count", "inputs": [[1]], "outputs": [2]}
    assert score(code, truth) == 1
    assert default_compute_score("taco", f"<think>\n```python\n{code}\n```", truth, None, LOCAL) == 0


@pytest.mark.parametrize("truth", ["12", {"inputs": ["1"], "outputs": []}, {"inputs": [], "outputs": []}])
def test_a_truth_without_cases_is_refused(truth):
    with pytest.raises(DataError, match="lists inputs and outputs"):
        score("print(1)", truth)


def test_a_servers_failure_is_tried_again_and_is_never_a_score(server):
    sandbox, truth = Sandbox(url=server.url), {"inputs": [""], "outputs": ["1"]}
    server.answers += [(504, {}), (429, {})]
    assert score("print(1)", truth, sandbox) == 1
    for answers in ([(500, {})] * 3, [(404, {})], [(200, {"status": "SandboxError"})], [(200, [])]):
        server.answers += answers
        with pytest.raises(SandboxError):
            score("print(1)", truth, sandbox)
        assert not server.answers


def test_verls_keys_reach_the_reward_processes(server):
    config = load_config(
        ["reward_model.sandbox_fusion.url=http://a/run_code", "+reward.sandbox_fusion.max_concurrent=3"]
    )
    assert (config.sandbox.url, config.sandbox.max_concurrent) == ("http://a/run_code", 3)

    config.sandbox.url, config.reward_model.num_workers = server.url, 1
    function = start_reward_function(config)
    try:
        solution = "```python\nprint(sum(map(int, input().split())))\n```"
        assert function(data_source="codecontests", solution_str=solution, ground_truth=SUMS, extra_info={}) == 0.75
    finally:
        function.close()
    assert len(server.requests) == 4
