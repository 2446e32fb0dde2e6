"""Noticing a worker's death while the controller is busy with something else, such as a slow reward."""

import signal
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from typing import Any

_GRACE_SECONDS = 3  # Usually the controller is waiting for that worker, and finds out by itself.


class _WorkerDied(BaseException):
    """Not an Exception, so that the user's code which it interrupts lets it through."""


@contextmanager
def interrupted_by(deaths: Sequence[Future[Any]]) -> Iterator[None]:
    """Raise the error of the first of `deaths` to fail, wherever the block is. Only on the main thread."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    ended, main, is_armed = Future[Any](), threading.get_ident(), True

    def watch() -> None:
        wait([ended, *deaths], return_when=FIRST_COMPLETED)
        if not wait([ended], _GRACE_SECONDS).done:
            signal.pthread_kill(main, signal.SIGUSR1)

    def interrupt(*_: object) -> None:
        if is_armed and any(death.done() for death in deaths):
            raise _WorkerDied

    previous, watcher = signal.signal(signal.SIGUSR1, interrupt), threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    except _WorkerDied:
        next(death for death in deaths if death.done()).result()
    finally:
        is_armed = False
        ended.set_result(None)
        watcher.join()
        signal.signal(signal.SIGUSR1, previous)
