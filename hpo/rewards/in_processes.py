"""Plain reward functions run in processes, since only a process can be stopped at any point.

These are fresh interpreters and not `multiprocessing` children, which would either inherit torch's threads or run the
user's main script again. Each leads a process group, so that whatever it started ends with it.
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from queue import LifoQueue
from typing import Any

from hpo.errors import RewardError
from hpo.rewards.functions import Call, Failure, FunctionSource, RewardFunction
from hpo.rewards.pickling import ARGUMENTS, pack, unpack_result


class FunctionInProcesses(RewardFunction):
    def __init__(self, source: FunctionSource, timeout: float, processes: int) -> None:
        super().__init__(source, timeout)
        self.concurrency = processes
        self._processes = [_Process(source) for _ in range(processes)]
        # Reuse the most recently used process, so that no more start than the load needs.
        self._idle: LifoQueue[_Process] = LifoQueue()
        for process in self._processes:
            self._idle.put(process)
        self._threads = ThreadPoolExecutor(processes, "hpo-reward")
        self._threads.submit(self._processes[-1].ensure_started).result()

    def _run(self, calls: Sequence[Call], seconds: float) -> list[Any]:
        return list(self._threads.map(lambda call: self._run_one(call, seconds), calls))

    def _run_one(self, call: Call, seconds: float) -> Any:
        process = self._idle.get()
        try:
            return process.call(call, seconds)
        finally:
            self._idle.put(process)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for process in self._processes:
            process.close()
        self._threads.shutdown()


class _Process:
    """One reward process. It starts on first use, and restarts after it was killed or has died."""

    def __init__(self, source: FunctionSource) -> None:
        self._source = source
        self._child: subprocess.Popen[bytes] | None = None
        self._connection: Connection
        self._closed = False
        self._lock = threading.Lock()  # `close` comes from another thread.

    def call(self, call: Call, seconds: float) -> Any:
        self.ensure_started()
        try:
            self._connection.send_bytes(pack(call, ARGUMENTS))
            if self._connection.poll(min(seconds, 1e6)):
                return unpack_result(self._connection.recv_bytes())
        except (EOFError, OSError):
            return Failure(f"The process that ran {self._source.name} died, with exit status {self._kill()}.")
        self._kill()
        return self._source.timed_out(seconds)

    def ensure_started(self) -> None:
        with self._lock:
            if self._closed:
                raise RewardError("The reward function's processes have been closed.")
            if self._child is not None:
                return
            self._connection, theirs = Pipe()
            with theirs:
                self._child = subprocess.Popen(
                    [sys.executable, "-m", "hpo.rewards.serve", str(theirs.fileno())],
                    stdin=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    env={"OMP_NUM_THREADS": "1", **os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
                    start_new_session=True,
                )
        try:
            self._connection.send_bytes(pack(self._source, ARGUMENTS))
            problem = pickle.loads(self._connection.recv_bytes())
        except (EOFError, OSError):
            problem = Failure(f"it exited with status {self._kill()}")
        if problem is not None:
            self._kill()
            raise RewardError(f"A process for {self._source.name} could not start: {problem.reason}")

    def close(self) -> None:
        self._closed = True
        self._kill()

    def _kill(self) -> int | None:
        with self._lock:
            child, self._child = self._child, None
        if child is None:
            return None
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)
        return child.wait()
