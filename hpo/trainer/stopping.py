"""Ctrl-C and SIGTERM as a request, which the loop heeds where the weights are those of a finished step."""

import os
import select
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from hpo.errors import Interrupted

_ECHO_SECONDS = 1  # A wrapper such as `timeout` passes on the signal that its whole process group has had already.
_READER_SECONDS = 0.2  # For a `tee` to die of the same signal.


class StopRequested(Interrupted):
    """Raised only between updates, so the run can still be saved."""


class StopRequest:
    def __init__(self) -> None:
        self._signal: int | None = None
        self._since = 0.0

    def check(self) -> None:
        if self._signal is not None:
            _drop_unread_output()
            raise StopRequested(self._signal)

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Only the main thread can listen."""
        signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.signal(number, self._hear) for number in signals}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _hear(self, number: int, _: object) -> None:
        if self._signal is None:
            self._signal, self._since = number, time.monotonic()
            with suppress(OSError):  # Not `print`, which the signal may have come in the middle of.
                os.write(2, b"Stopping. A second signal stops at once, without saving.\n")
            time.sleep(_READER_SECONDS)
            _drop_unread_output()
        elif time.monotonic() - self._since > _ECHO_SECONDS:
            raise Interrupted(number)


def _drop_unread_output() -> None:
    """Ctrl-C ends the rest of a pipeline too, and printing to that would fail before the run is saved."""
    outputs = select.poll()
    for descriptor in (1, 2):
        outputs.register(descriptor, select.POLLOUT)
    for descriptor, state in outputs.poll(0):
        if state & (select.POLLERR | select.POLLHUP):
            os.dup2(nowhere := os.open(os.devnull, os.O_WRONLY), descriptor)
            os.close(nowhere)
