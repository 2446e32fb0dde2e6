"""One replica of an engine, in a worker's process."""

import asyncio
from collections.abc import Iterable, Mapping
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from hpo.background import BackgroundLoop
from hpo.config.schema import Config
from hpo.engines.engine import EngineSetup, Generation, GenerationRequest, get_engine_cls
from hpo.engines.external.engine import open_transport
from hpo.errors import EngineError
from hpo.models.loading import load_tokenizer, own_device
from hpo.parallel.process_groups import join_world
from hpo.plan.layout import Layout
from hpo.single_controller.base import Worker
from hpo.single_controller.base.decorator import Dispatch, Execute, register

Outcome = Generation | EngineError | None  # None for a request that was cancelled.
_POLL_SECONDS = 10


class RolloutWorker(Worker):
    """A replica's worker. Requests and results travel in batches, keyed by the tickets that the controller assigns."""

    def __init__(self, config: Config, layout: Layout, actor: Any = None, weights_follow: bool = True) -> None:
        """Set up the worker. With tensor parallelism, only the first worker of each replica owns the engine."""
        replica, place = divmod(self.rank, layout.workers_per_replica)
        tokenizer, model = load_tokenizer(config.actor_rollout_ref.model), actor and actor.policy()
        setup = EngineSetup(
            config=config,
            layout=layout,
            tokenizer=tokenizer,
            actor_model=model,
            weights_follow=weights_follow,
            replica=replica,
        )
        if layout.workers_per_replica > 1:
            join_world(own_device(layout.device), config.actor_rollout_ref.nccl_timeout)
        self._transport = open_transport(setup)[0] if place else None
        if not place:
            self.engine = get_engine_cls(layout.engine)(setup)
        self._loop = BackgroundLoop("hpo-replica")
        self._running: dict[int, asyncio.Task[Generation]] = {}
        self._finished: SimpleQueue[tuple[int, asyncio.Task[Generation]]] = SimpleQueue()

    @register(execute_mode=Execute.RANK_ZERO)
    def is_reproducible(self) -> bool:
        return self.engine.reproducible

    @register(execute_mode=Execute.RANK_ZERO)
    def takes_images(self) -> bool:
        return self.engine.takes_images

    def start(self, requests: Mapping[int, GenerationRequest], cancelled: Iterable[int]) -> None:
        async def on_one_turn() -> None:  # Start all in one event-loop turn, so that the engine batches them together.
            for ticket, request in requests.items():
                self._running[ticket] = asyncio.create_task(self.engine.generate(request))
                self._running[ticket].add_done_callback(lambda _, ticket=ticket: self._finish(ticket))  # type: ignore[misc]
            for ticket in self._running.keys() & cancelled:
                self._running[ticket].cancel()

        self._loop.run(on_one_turn())

    def _finish(self, ticket: int) -> None:
        self._finished.put((ticket, self._running.pop(ticket)))

    def finished(self) -> dict[int, Outcome]:
        """Wait a while for results, and return them. Raise if the engine has failed. Other calls run concurrently."""
        tasks = []
        with suppress(Empty):
            tasks.append(self._finished.get(timeout=_POLL_SECONDS))
            while True:
                tasks.append(self._finished.get_nowait())
        return {ticket: _outcome(task) for ticket, task in tasks}

    @register(Dispatch.ONE_TO_ALL, blocking=False)
    def control(self, method: str, *arguments: Any) -> None:
        """Run one of the engine's methods that return nothing."""
        if self._transport is None:
            self._loop.run(getattr(self.engine, method)(*arguments))
        elif method == "load_weights":
            self._transport.follow(arguments[0])

    @register(Dispatch.ONE_TO_ALL, blocking=False)
    def release_memory(self) -> None:
        """Free this worker's cached GPU memory, since every GPU of a replica needs room before the engine wakes."""
        if self._transport:
            self._transport.release_memory()

    def close(self) -> None:
        if self._transport is None:
            self._loop.run(self.engine.close())
        self._loop.close()


def _outcome(task: "asyncio.Task[Generation]") -> Outcome:
    try:
        return None if task.cancelled() else task.result()
    except EngineError as error:  # Only this request failed. The engine still works.
        return error
