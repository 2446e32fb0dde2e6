"""One long-lived child process with the pretend GPU. Its patches are global, so they stay out of the tests' own."""

import os
import pickle
import socket
import subprocess
import sys
import traceback
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from unittest.mock import patch

from ray import cloudpickle

from tests.support.fake_cuda import environment

until_exit = ExitStack()  # For what several calls share in the child, such as a Ray cluster.


class GpuProcess:
    """`gpu(function, *arguments)` returns or raises what the function does in the child. A closure will do."""

    def __init__(self, log):
        self._log, self._child = log, None

    def __call__(self, function, *arguments, card="H100", count=1, gib=None):
        machine = {"FAKE_CUDA_CARD": card, "FAKE_CUDA_COUNT": str(count), "FAKE_CUDA_GIB": str(gib or "")}
        request = cloudpickle.dumps((function, arguments, machine))
        if self._child is None:
            self._start()
        seen = self._log.stat().st_size
        try:
            self._connection.send_bytes(request)
            result, error = pickle.loads(self._connection.recv_bytes())
        except BaseException:  # The child has died, or is still busy. The next call gets a new one.
            self._child.terminate()
            self.close()
            raise
        finally:  # Pytest shows it with the test that it belongs to.
            print(self._log.read_bytes()[seen:].decode(errors="replace"), end="")
        if error is not None:
            raise error
        return result

    def _start(self):
        ours, theirs = socket.socketpair()
        variables = environment(PYTHONUNBUFFERED="1")
        variables.pop("CUDA_VISIBLE_DEVICES", None)  # It speaks of the real machine.
        with theirs, self._log.open("ab") as log:
            command = [sys.executable, "-c", f"from {__name__} import serve; serve({theirs.fileno()})"]
            self._child = subprocess.Popen(command, env=variables, pass_fds=[theirs.fileno()], stdout=log, stderr=log)
        self._connection = Connection(ours.detach())

    def close(self):
        if self._child is not None:
            self._connection.close()
            self._child.wait()
            self._child = None


def serve(descriptor):
    import torch  # noqa: F401 (The pretend GPU belongs to the thread that first imports it.)

    with until_exit, Connection(descriptor) as connection, suppress(EOFError):
        while True:
            connection.send_bytes(_answer(connection.recv_bytes()))


def _answer(request):
    from hpo.attention.kernel_choice import best_kernel
    from hpo.parallel.flops import peak_flop_rate

    for remembers_the_card in (best_kernel, peak_flop_rate):
        remembers_the_card.cache_clear()
    try:
        function, arguments, machine = pickle.loads(request)
        with patch.dict(os.environ, machine):
            return cloudpickle.dumps((function(*arguments), None))
    except BaseException as error:  # Pytest's own failures are no `Exception`.
        report = f"On the pretend GPU:\n{traceback.format_exc()}"
        error.add_note(report)
        try:
            pickle.loads(answer := cloudpickle.dumps((None, error)))
        except Exception:
            return cloudpickle.dumps((None, AssertionError(report)))
        return answer
