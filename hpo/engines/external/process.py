"""The process in which one replica of vLLM or SGLang runs.

The engines need a process of their own: they set signal handlers, choose GPUs from the environment and import the main
module again, and on a failure SGLang kills its whole process tree.
"""

import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import Future
from contextlib import suppress
from itertools import count
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from hpo.engines.external.launch import Launch
from hpo.engines.external.log_excerpt import with_causes
from hpo.errors import WorkerError
from hpo.subprocesses import describe_status

_LOG_BYTES = 200_000


class ServerProcess:
    """A client that calls the methods of `server.Server` from any thread. The methods start in the order called."""

    def __init__(self, launch: Launch, log: Path) -> None:
        self._name, self._log = launch.engine, log
        ours, theirs = socket.socketpair()
        command = [
            sys.executable,
            "-m",
            "hpo.engines.external.server",
            str(theirs.fileno()),
            str(launch.folder),
        ]
        with theirs, log.open("ab") as output:
            self._log_start = output.tell()
            self._process = subprocess.Popen(
                command,
                env=launch.environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._connection = Connection(ours.detach())
        self._numbers, self._sending = count(), threading.Lock()
        self._waiting: dict[int, Future[Any]] = {}
        self._failure: WorkerError | None = None
        self._reader = threading.Thread(target=self._read, name=f"hpo-{self._name}", daemon=True)
        self._reader.start()

    @property
    def pid(self) -> int:
        return self._process.pid

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        future = Future[Any]()
        future.set_running_or_notify_cancel()
        with self._sending:
            if self._failure:
                raise self._failure
            number = next(self._numbers)
            self._waiting[number] = future
            with suppress(OSError):  # If the process has died, the reader thread reports why.
                self._connection.send((number, method, arguments))
        return future

    def _read(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                number, result, error = self._connection.recv()
                future = self._waiting.pop(number)
                future.set_exception(self._with_log(error)) if error else future.set_result(result)
        self._kill()
        ending = describe_status(self._process.wait())
        with self._sending:
            self._failure = self._with_log(WorkerError(f"The {self._name} engine's process {ending}."))
            self._connection.close()
        while self._waiting:
            self._waiting.popitem()[1].set_exception(self._failure)

    def _with_log(self, error: Any) -> Any:
        """Add a log excerpt to a `WorkerError`, since the cause is usually in what the engine's processes printed."""
        if not isinstance(error, WorkerError):
            return error
        with suppress(OSError), self._log.open("rb") as file:
            file.seek(max(self._log_start, self._log.stat().st_size - _LOG_BYTES))
            return WorkerError(with_causes(f"{error}\nFrom {self._log}:", file.read().decode(errors="replace")))
        return error

    def _kill(self) -> None:
        if self._process.returncode is None:  # Once the process has been reaped, its id may be reused.
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        self._kill()
        self._reader.join()
