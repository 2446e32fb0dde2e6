"""A check's crash or hang costs only its own results, and leaves no process behind."""

import pickle
import signal
import subprocess
import sys
from functools import partial

import pytest

from hpo.check.isolation import isolated
from hpo.errors import WorkerError
from tests.support.runs import is_running, wait_until

WITH_A_CHILD = "yield __import__('subprocess').Popen(['sleep', '600']).pid; __import__('time').sleep(600)"


def program(body):
    """A function for the child, which is thus spared the import of the tests and of torch."""
    return partial(eval, f"(exec({f'def run(): {body}'!r}, scope := {{}}), scope['run']())[1]", {})


def test_results_and_output_come_back(tmp_path):
    with (tmp_path / "log").open("ab") as log:
        assert list(isolated(program("print('said'); yield None; yield []"), 60, log)) == [None, []]
    assert (tmp_path / "log").read_text() == "said\n"


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ("os.kill(os.getpid(), 11)", "ended by a signal .Segmentation fault"),
        ("os.kill(os.getpid(), 35)", "ended by a signal .Real-time"),
        ("os.kill(os.getpid(), 9)", "out of memory"),
        ("os._exit(0)", "exited with status 0"),
    ],
)
def test_a_crash_is_named_after_the_results_before_it(ending, message):
    results = isolated(program(f"import os; yield 1; {ending}"), 60)
    assert next(results) == 1
    with pytest.raises(WorkerError, match=message):
        next(results)


def test_a_hang_ends_with_its_children_and_its_place_is_logged(tmp_path):
    with (tmp_path / "log").open("ab") as log:
        results = isolated(program(WITH_A_CHILD), 3, log)
        grandchild = next(results)
        with pytest.raises(WorkerError, match=r"within 3 s.*--timeout"):
            next(results)
    wait_until(lambda: not is_running(grandchild))
    assert "in run" in (tmp_path / "log").read_text()


def test_the_processes_end_when_the_command_is_killed():
    script = "import pickle, sys; from hpo.check.isolation import isolated\n"
    script += "for pid in isolated(pickle.load(sys.stdin.buffer), 600): print(pid, flush=True)"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as command:
        pickle.dump(program(WITH_A_CHILD), command.stdin)
        command.stdin.flush()
        grandchild = int(command.stdout.readline())
        command.send_signal(signal.SIGKILL)
    wait_until(lambda: not is_running(grandchild))
