"""A worker group whose workers live in Ray's processes."""

import uuid
from collections.abc import Sequence
from concurrent.futures import Future
from itertools import groupby
from typing import Any

import ray

from hpo.single_controller.base.dispatch import Call, Collect
from hpo.single_controller.base.worker_group import GroupFuture, WorkerGroup
from hpo.single_controller.ray.host import hosted_worker
from hpo.single_controller.ray.processes import Processes, RemoteResult
from hpo.single_controller.ray.resource_pool import RayResourcePool

_INLINE_BYTES = 100_000  # Ray sends smaller arguments inside the call.


class RayClassWithInitArgs:
    """A worker class, plain or under `@ray.remote`, and the arguments to build it with."""

    def __init__(self, cls: Any, *args: Any, **kwargs: Any) -> None:
        self.cls, self.args, self.kwargs = getattr(cls, "__ray_actor_class__", cls), args, kwargs
        self.options: dict[str, Any] = {}
        if runtime_env := getattr(cls, "_default_options", {}).get("runtime_env"):
            self.options["runtime_env"] = runtime_env

    def update_options(self, options: dict[str, Any]) -> None:
        """Add Ray's actor options. The pool decides the resources and the place."""
        self.options |= options


class RayFuture(GroupFuture, list[Any]):
    """A future whose `get()` joins the results. As in verl, it is also a list of each rank's `ray.ObjectRef`."""

    def __init__(self, processes: Processes, calls: list[RemoteResult], collect: Collect) -> None:
        list.__init__(self, [call.reference for call in calls])
        self._processes, self._calls, self._collect = processes, calls, collect

    def get(self) -> Any:
        return self._collect(self._processes.results(self._calls))


class RayWorkerGroup(WorkerGroup):
    """Starts a process for each place of the pool, and builds a worker in each."""

    def __init__(self, resource_pool: RayResourcePool, ray_cls_with_init: RayClassWithInitArgs) -> None:
        super().__init__(ray_cls_with_init.cls, resource_pool.world_size)
        self._processes, self._owns_processes = Processes(resource_pool, ray_cls_with_init.options), True
        self._build(ray_cls_with_init)

    def colocate(self, worker_class: type, /, *args: Any, **kwargs: Any) -> "RayWorkerGroup":
        """Return another group in the same processes. A group passed as an argument arrives as that rank's worker."""
        group, recipe = object.__new__(RayWorkerGroup), RayClassWithInitArgs(worker_class, *args, **kwargs)
        WorkerGroup.__init__(group, recipe.cls, self.world_size)
        group._processes, group._owns_processes = self._processes, False
        group._build(recipe)
        return group

    def _build(self, recipe: RayClassWithInitArgs) -> None:
        self._name, self._is_running = f"{recipe.cls.__name__}-{uuid.uuid4().hex}", True
        call = ray.cloudpickle.dumps((recipe.cls, recipe.args, recipe.kwargs))
        try:
            self._processes.results(
                [self._processes.submit(r, "add", self._name, call) for r in range(self.world_size)]
            )
        except BaseException:
            self.shutdown()
            raise

    def __reduce__(self) -> tuple[Any, ...]:
        return hosted_worker, (self._name,)

    @property
    def deaths(self) -> Sequence[Future[Any]]:
        """Return for each rank a future that fails, with the cause, when the rank's process ends."""
        return self._processes.deaths

    def submit(self, rank: int, method_name: str, /, *args: Any) -> Future[Any]:
        """Start any method on one worker. A worker runs its calls one at a time, in order."""
        return self._submit(rank, method_name, Call(args, {}))

    def submit_aside(self, rank: int, method_name: str, /, *args: Any) -> Future[Any]:
        """Start a blocking method on a side thread of one worker, so that it does not hold up the other calls."""
        return self._submit(rank, method_name, Call(args, {}), aside=True)

    def execute_all_aside(self, method_name: str) -> list[Any]:
        calls = [self._submit(rank, method_name, Call((), {}), aside=True) for rank in range(self.world_size)]
        return self._processes.results(calls)

    def _submit(self, rank: int, method_name: str, call: Call, aside: bool = False) -> RemoteResult:
        return self._send(rank, method_name, _pickled(call), aside)

    def _send(self, rank: int, method_name: str, arguments: Any, aside: bool = False) -> RemoteResult:
        if not self._is_running:
            raise RuntimeError(f"This group of {self.worker_class.__name__}s has been shut down")
        return self._processes.submit(rank, "call", self._name, method_name, arguments, aside=aside)

    def _start(self, method_name: str, calls: list[Call], collect: Collect) -> RayFuture:
        """Ranks that get the very same arguments share one copy in the object store, which a node fetches once."""
        started = []
        for _, alike in groupby(enumerate(calls), lambda each: [*map(id, each[1].values())]):
            ranks, (call, *others) = zip(*alike, strict=True)
            pickled = _pickled(call)
            arguments = ray.put(pickled) if others and len(pickled) > _INLINE_BYTES else pickled
            started += [self._send(rank, method_name, arguments) for rank in ranks]
        return RayFuture(self._processes, started, collect)

    def shutdown(self) -> None:
        """End the processes, or for a colocated group remove only its workers. This does not wait."""
        self._is_running = False
        if self._owns_processes:
            self._processes.kill()
        else:
            self._processes.notify("remove", self._name)


def _pickled(call: Call) -> bytes:
    call = call.map(lambda value: ray.get(value) if isinstance(value, ray.ObjectRef) else value)
    return ray.cloudpickle.dumps((call.args, call.kwargs))
