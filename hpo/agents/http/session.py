"""One episode's requests while they are under way: a retry joins its original, and none outlives its clients."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from hpo.agents.episode import Episode
from hpo.agents.http.answering import Answering
from hpo.agents.http.request import OVERFLOW, ApiError, Request, new_id


class Exchange:
    """A request and the sampling of its answer."""

    def __init__(self, answering: Answering, request: Request) -> None:
        self.id, self.prompt_tokens, self.clients, self.is_delivered = new_id(""), 0, 0, False
        self.task = asyncio.create_task(answering.answer(request, self.id, self._on_start))

    def _on_start(self, prompt_tokens: int) -> None:
        self.prompt_tokens = prompt_tokens

    def serves(self, is_retry: bool) -> bool:
        """Return whether an equal request gets this answer. Unless it is a retry, it asks for another sample."""
        if self.task.cancelling() or (self.task.done() and (self.task.cancelled() or self.task.exception())):
            return False
        return is_retry or not (self.is_delivered or self.clients)


class Session:
    def __init__(self, episode: Episode, splits_reasoning: bool) -> None:
        self.episode, self.answering = episode, Answering(episode, splits_reasoning)
        self._latest: dict[bytes, Exchange] = {}
        self._under_way: set[asyncio.Task[object]] = set()

    @contextmanager
    def exchange(self, request: Request, digest: bytes, is_retry: bool) -> Iterator[Exchange]:
        """Start or join the request's exchange. The sampling stops when the last of its clients has gone."""
        if not (exchange := self._latest.get(digest)) or not exchange.serves(is_retry):
            self._latest[digest] = exchange = Exchange(self.answering, request)
            self._under_way.add(exchange.task)
            exchange.task.add_done_callback(self._on_done)
        exchange.clients += 1
        try:
            yield exchange
            exchange.is_delivered = True
        finally:
            exchange.clients -= 1
            if not exchange.clients:
                exchange.task.cancel()

    def close(self) -> None:
        for task in self._under_way:
            task.cancel()

    def _on_done(self, task: asyncio.Task[object]) -> None:
        self._under_way.discard(task)
        error = None if task.cancelled() else task.exception()
        if isinstance(error, ApiError) and error.code == OVERFLOW:  # A stream that has begun gets no status.
            self.episode.was_refused = True
        if error and self.episode.engine_failure:
            self.episode.abandon()  # The run is about to stop, whatever the agent makes of the error.
