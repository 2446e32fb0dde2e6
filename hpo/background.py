"""Work on other threads that never keeps the process from exiting."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, wait
from typing import Any, TypeVar

Result = TypeVar("Result")
_GRACE_SECONDS = 5


class BackgroundLoop:
    """An event loop that goes on running while its owner's thread does something else."""

    def __init__(self, name: str) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name=name, daemon=True)
        self._thread.start()

    def submit(self, coroutine: Coroutine[Any, Any, Result]) -> Future[Result]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def run(self, coroutine: Coroutine[Any, Any, Result]) -> Result:
        return self.submit(coroutine).result()

    def cancel_all(self) -> bool:
        """Cancel whatever still runs. Returns false if blocking code holds the loop up."""
        return bool(wait([self.submit(_cancel_other_tasks())], _GRACE_SECONDS).done)

    def close(self) -> None:
        """Stop the loop, or abandon it if it is held up."""
        if self._loop.is_closed() or not self.cancel_all():
            return
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


async def _cancel_other_tasks() -> None:
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)


async def in_daemon_thread(function: Callable[[], Result]) -> Result:
    """Like `asyncio.to_thread`, whose threads Python waits for at exit, even those that never end."""
    future: Future[Result] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)
