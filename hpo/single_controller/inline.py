"""The launcher for a job of one worker, which lives in the controller's process."""

from concurrent.futures import Future
from typing import Any

from hpo.single_controller.base.dispatch import Call
from hpo.single_controller.base.worker_group import WorkerGroup
from hpo.single_controller.environment import environment


class InlineWorkerGroup(WorkerGroup):
    """A group of one. Its methods run on the caller's thread, so a debugger steps straight into them."""

    def __init__(self, worker_class: type, /, *args: Any, **kwargs: Any) -> None:
        super().__init__(worker_class, world_size=1)
        with environment(RANK="0", WORLD_SIZE="1"):
            self.worker = worker_class(*args, **kwargs)

    def _submit(self, rank: int, method_name: str, call: Call) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_result(getattr(self.worker, method_name)(*call.args, **call.kwargs))
        return future

    def shutdown(self) -> None:
        self.worker = None
