"""The controller's view of an engine that has replicas in workers."""

import asyncio
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import TYPE_CHECKING, Any

from torch import Tensor

from hpo.background import in_daemon_thread
from hpo.engines.engine import Engine, EngineSetup, Generation, GenerationRequest

if TYPE_CHECKING:
    from hpo.single_controller.ray import RayWorkerGroup


@dataclass(eq=False)
class _Replica:
    rank: int
    open: dict[int, tuple[GenerationRequest, asyncio.Future[Generation]]] = field(default_factory=dict)  # By ticket.
    load: int = 0  # The most tokens that its open requests may need, counting a group's prompt once.
    unsent: dict[int, GenerationRequest] = field(default_factory=dict)
    cancelled: list[int] = field(default_factory=list)
    reader: asyncio.Task[None] | None = None


@dataclass
class _Home:
    """The replica that gets a group's requests for as long as any is open, so that they share one prefill."""

    replica: _Replica
    prompt_tokens: int
    requests: int = 0


class ReplicatedEngine(Engine):
    """An engine with replicas. Requests made in one event-loop turn reach a replica together, as with one engine."""

    def __init__(self, setup: EngineSetup, workers: "RayWorkerGroup") -> None:
        super().__init__(setup)
        self.reproducible = workers.is_reproducible()
        self.takes_images = workers.takes_images()
        self._workers = workers
        self._replicas = [_Replica(rank) for rank in range(0, workers.world_size, setup.layout.workers_per_replica)]
        self._homes: dict[str | int, _Home] = {}
        self._earlier_homes: dict[str | int, _Replica] = {}  # The replica that has cached each group's earlier turns.
        self._tickets = count()
        self._send_is_due = False
        self._failure: BaseException | None = None

    async def generate(self, request: GenerationRequest) -> Generation:
        if self._failure:
            raise self._failure
        ticket, future = next(self._tickets), asyncio.get_running_loop().create_future()
        group = request.group or ticket
        if group not in self._homes:
            chosen = self._earlier_homes.get(group) or min(self._replicas, key=lambda each: each.load)
            self._homes[group] = _Home(chosen, len(request.prompt_ids))
            chosen.load += len(request.prompt_ids)
        home = self._homes[group]
        if request.may_go_on:
            self._earlier_homes[group] = home.replica
        replica, home.requests = home.replica, home.requests + 1
        replica.open[ticket], replica.unsent[ticket] = (request, future), request
        replica.load += request.params.max_tokens
        self._send_soon()
        try:
            return await future
        except asyncio.CancelledError:
            replica.cancelled.append(ticket)
            self._send_soon()
            raise
        finally:
            del replica.open[ticket]
            home.requests -= 1
            replica.load -= request.params.max_tokens + (0 if home.requests else self._homes.pop(group).prompt_tokens)

    def _send_soon(self) -> None:
        if not self._send_is_due:
            self._send_is_due = True
            asyncio.get_running_loop().call_soon(self._send)

    def _send(self) -> None:
        self._send_is_due = False
        for replica in self._replicas:
            if (replica.unsent or replica.cancelled) and not self._failure:
                started = self._workers.submit(replica.rank, "start", replica.unsent, replica.cancelled)
                asyncio.wrap_future(started).add_done_callback(self._fail_if_raised)
                replica.unsent, replica.cancelled = {}, []
                if replica.reader is None or replica.reader.done():
                    replica.reader = asyncio.create_task(self._read(replica))
                    replica.reader.add_done_callback(self._fail_if_raised)

    async def _read(self, replica: _Replica) -> None:
        while any(not future.done() for _, future in replica.open.values()):
            outcomes = await asyncio.wrap_future(self._workers.submit_aside(replica.rank, "finished"))
            for ticket, outcome in outcomes.items():
                if ticket in replica.open and not (future := replica.open[ticket][1]).done():
                    (future.set_result if isinstance(outcome, Generation) else future.set_exception)(outcome)

    def _fail_if_raised(self, call: asyncio.Future[None]) -> None:
        if call.cancelled() or (error := call.exception()) is None:
            return
        self._failure = self._failure or error
        for replica in self._replicas:
            for _, future in replica.open.values():
                if not future.done():
                    future.set_exception(self._failure)

    async def _on_all(self, method: str, *arguments: object) -> None:
        self._send()  # Calls reach a worker in order, so `method` runs after every request made so far.
        await in_daemon_thread(self._workers.control(method, *arguments).get)

    async def abort(self, request_ids: Collection[str] | None = None) -> None:
        await self._on_all("abort", request_ids)

    async def pause(self) -> None:
        await self._on_all("pause")

    async def resume(self) -> None:
        await self._make_room()
        await self._on_all("resume")

    async def load_weights(self, buckets: Iterable[Mapping[str, Tensor]], version: int) -> None:
        """Have each worker iterate its own copy of `buckets`, so `ActorWeights` never pass through the controller."""
        await self._on_all("load_weights", buckets, version)
        self._earlier_homes.clear()
        self.version = version

    async def sleep(self) -> None:
        await self._on_all("sleep")

    async def wake(self) -> None:
        await self._make_room()
        await self._on_all("wake")

    async def _make_room(self) -> None:
        if self.setup.layout.workers_per_replica > 1:
            await in_daemon_thread(self._workers.release_memory().get)

    async def close(self) -> None:
        """Stop reading results. The replicas end with their workers, which might never answer after a failure."""
        for replica in self._replicas:
            if replica.reader:
                replica.reader.cancel()


class DistantEngine(ReplicatedEngine):
    """An engine on its own pool. `sender` on the actor's pool relays the weights to `receiver` on the engine's."""

    def __init__(
        self, setup: EngineSetup, workers: "RayWorkerGroup", sender: "RayWorkerGroup", receiver: "RayWorkerGroup"
    ) -> None:
        super().__init__(setup, workers)
        self._sender, self._receiver = sender, receiver
        address = sender.listen()
        connecting = sender.connect()
        receiver.connect(*address)
        connecting.get()

    async def load_weights(self, buckets: Iterable[Mapping[str, Tensor]], version: int) -> None:
        sending = self._sender.send(buckets)
        received: Any = self._receiver
        await asyncio.gather(in_daemon_thread(sending.get), super().load_weights(received, version))

    async def sleep(self) -> None:
        """Do nothing, since no other role needs the engine's memory."""

    async def wake(self) -> None:
        """Do nothing, since this engine never sleeps."""
