"""One replica of an engine, in a worker's process beside its shard of the actor."""

import asyncio
from collections.abc import Iterable, Mapping
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from hpo.background import BackgroundLoop
from hpo.config.layout import Layout
from hpo.config.schema import Config
from hpo.errors import HpoError
from hpo.models.loading import load_tokenizer
from hpo.single_controller.base import Worker
from hpo.single_controller.base.decorator import Dispatch, Execute, register
from hpo.workers.rollout.engine import EngineSetup, Generation, GenerationRequest, get_engine_cls

Outcome = Generation | HpoError | None  # None for a request that was cancelled.
_POLL_SECONDS = 10


class RolloutWorker(Worker):
    """Requests go in and results come out in batches, each under the ticket that the controller gave it."""

    def __init__(self, config: Config, layout: Layout, actor: Any) -> None:
        tokenizer = load_tokenizer(config.actor_rollout_ref.model)
        setup = EngineSetup(
            config=config, layout=layout, tokenizer=tokenizer, actor_model=actor.policy(), weights_follow=True
        )
        self.engine = get_engine_cls(layout.engine)(setup)
        self._loop = BackgroundLoop("hpo-replica")
        self._running: dict[int, asyncio.Task[Generation]] = {}
        self._finished: SimpleQueue[tuple[int, asyncio.Task[Generation]]] = SimpleQueue()

    @register(execute_mode=Execute.RANK_ZERO)
    def is_reproducible(self) -> bool:
        return self.engine.reproducible

    def start(self, requests: Mapping[int, GenerationRequest], cancelled: Iterable[int]) -> None:
        async def on_one_turn() -> None:  # What arrives together is batched together.
            for ticket, request in requests.items():
                self._running[ticket] = asyncio.create_task(self.engine.generate(request))
                self._running[ticket].add_done_callback(lambda _, ticket=ticket: self._finish(ticket))  # type: ignore[misc]
            for ticket in self._running.keys() & cancelled:
                self._running[ticket].cancel()

        self._loop.run(on_one_turn())

    def _finish(self, ticket: int) -> None:
        self._finished.put((ticket, self._running.pop(ticket)))

    def finished(self) -> dict[int, Outcome]:
        """Wait a while for results. It runs beside the worker's other calls, and raises if the engine has failed."""
        tasks = []
        with suppress(Empty):
            tasks.append(self._finished.get(timeout=_POLL_SECONDS))
            while True:
                tasks.append(self._finished.get_nowait())
        return {ticket: _outcome(task) for ticket, task in tasks}

    @register(Dispatch.ONE_TO_ALL, blocking=False)
    def control(self, method: str, *arguments: Any) -> None:
        """Run one of the engine's methods that return nothing."""
        self._loop.run(getattr(self.engine, method)(*arguments))

    def close(self) -> None:
        self._loop.run(self.engine.close())
        self._loop.close()


def _outcome(task: "asyncio.Task[Generation]") -> Outcome:
    try:
        return None if task.cancelled() else task.result()
    except HpoError as error:  # About this request, and not the engine.
        return error
