"""Running a function in its own process, so that a crash or a hang loses only that function's results.

The process is a fresh interpreter, because a fork cannot use CUDA once an import in its parent has looked for a GPU.
"""

import faulthandler
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import IO, Any

from hpo.errors import WorkerError
from hpo.subprocesses import describe_status

_EXIT_SECONDS = 20


def isolated(function: Callable[[], Iterable[Any]], seconds: float, log: IO[bytes] | None = None) -> Iterator[Any]:
    """Yield what `function()` yields in a child process that prints to `log`. Raise if the child dies or times out."""
    deadline, (ours, theirs) = time.monotonic() + seconds, Pipe()
    with theirs:
        command = [sys.executable, "-u", "-m", __name__, str(theirs.fileno()), str(seconds)]
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        child = subprocess.Popen(command, **streams, pass_fds=[theirs.fileno()], start_new_session=True)
    try:
        ours.send(function)
        while ours.poll(min(max(deadline - time.monotonic(), 0), 1e6)):
            if not (message := ours.recv()):
                with suppress(subprocess.TimeoutExpired):  # Let its exit handlers remove Ray's and torch's files.
                    child.wait(_EXIT_SECONDS)
                return
            yield message[0]
        raise WorkerError(f"It did not end within {seconds:g} s. If this machine is only slow, raise --timeout.")
    except (EOFError, ConnectionError):
        with suppress(subprocess.TimeoutExpired):
            child.wait(_EXIT_SECONDS)
        raise WorkerError(f"Its process {_ending(child.returncode)}.") from None
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()
        ours.close()


def _ending(status: int | None) -> str:
    if status is None:
        return "stopped answering"
    if status == -signal.SIGKILL:
        return "was killed, which usually means that the machine ran out of memory"
    return describe_status(status)


def _serve(connection: Connection, seconds: float) -> None:
    def end_with_parent() -> None:
        connection.poll(None)  # The parent sends nothing more, so this returns only when it is gone.
        os.killpg(0, signal.SIGKILL)

    faulthandler.enable()
    faulthandler.dump_traceback_later(min(0.9 * seconds, 1e6))  # The log then shows where a hang is.
    function = connection.recv()
    threading.Thread(target=end_with_parent, daemon=True).start()
    for item in function():
        connection.send([item])
    connection.send([])


if __name__ == "__main__":
    os.set_inheritable(int(sys.argv[1]), False)
    _serve(Connection(int(sys.argv[1])), float(sys.argv[2]))
