"""The main program of an engine's process, with the logic that vLLM and SGLang share."""

import asyncio
import importlib
import os
import subprocess
import sys
import threading
import traceback
from collections.abc import Collection
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial
from math import isfinite
from multiprocessing.connection import Connection
from typing import Any

from hpo.engines.engine import Generation, GenerationRequest, SamplingParams, StopReason
from hpo.engines.external.backend import Backend, Progress
from hpo.engines.external.launch import Launch
from hpo.engines.external.routed_experts import RoutingLayout, cannot_report
from hpo.engines.sample import Sample
from hpo.errors import EngineError, HpoError, WorkerError
from hpo.seeding import derive_seed

_ABORT_RETRY_SECONDS = 0.5


class Server:
    def __init__(self) -> None:
        self._running: dict[str, asyncio.Task[Any]] = {}
        self._aborted: set[str] = set()
        self._prefilled_tokens = 0

    async def start(self, launch: Launch, tokenizer: Any) -> None:
        self._decode = partial(tokenizer.decode, skip_special_tokens=False, clean_up_tokenization_spaces=False)
        module = importlib.import_module(f"hpo.engines.external.{launch.engine}_backend")
        self.backend: Backend = await module.start(launch)
        self._routing = launch.routing
        if self._routing:
            await self._try_experts(self._routing)

    async def _try_experts(self, routing: RoutingLayout) -> None:
        """Ask for the experts of a few tokens now, since some kernels choose experts without reporting them."""
        prompt, params = [0, 1, 2], SamplingParams(max_tokens=1, temperature=0)
        messages = [progress async for progress in self.backend.generate("trial", prompt, params, True)]
        try:
            routing.read(messages[-1].experts, len(prompt))
        except EngineError as error:
            raise cannot_report(str(error)) from error

    async def generate(
        self, name: str, request: GenerationRequest, earlier: Generation | None, version: int
    ) -> Generation:
        """Generate a sample, continuing from any `earlier` tokens, which the result includes."""
        sample, params = Sample(request), request.params
        if earlier is not None and len(earlier.token_ids):
            sample.restore(earlier)
            params = replace(params, max_tokens=sample.room, seed=derive_seed(params.seed, len(sample.tokens)))
        if request.wants_experts:
            if self._routing is None:
                raise EngineError("A request wants its experts, and the engine was started without router replay R3.")
            sample.note_experts(0, self._routing.of_no_tokens())
        self._running[name] = asyncio.current_task()  # type: ignore[assignment]
        try:
            stream = self.backend.generate(name, sample.context.tolist(), params, request.wants_experts, request.images)
            async with aclosing(stream):
                async for progress in stream:
                    self._take(name, sample, progress, version)
                    if progress.ending and request.wants_experts:
                        self._take_experts(name, sample, progress)
                    if sample.stop_reason and not progress.ending and name not in self._aborted:
                        self._aborted.add(name)
                        await self.backend.abort([name])
        finally:
            del self._running[name]
            self._aborted.discard(name)
        return sample.result()

    def _take(self, name: str, sample: Sample, progress: Progress, version: int) -> None:
        if len(progress.tokens) != len(progress.log_probs) or not all(map(isfinite, progress.log_probs)):
            raise EngineError("The engine's log-probs are missing or not finite. Its weights may be damaged.")
        for token, log_prob in zip(progress.tokens, progress.log_probs, strict=True):
            if not sample.stop_reason:  # The engine generates a few more tokens after a stop string.
                sample.append(token, log_prob, version, self._decode)
        if progress.ending:
            self._prefilled_tokens += len(sample.context) - progress.cached_tokens
            if progress.ending == "length":  # The limit may be the context length rather than `max_tokens`.
                sample.stop_reason = sample.stop_reason or StopReason.LENGTH
            elif not sample.stop_reason and name not in self._aborted:
                raise EngineError(f"The engine ended a request by itself: {progress.ending}")

    def _take_experts(self, name: str, sample: Sample, progress: Progress) -> None:
        assert self._routing is not None
        # An engine that aborts a waiting request has no experts for it. The request that continues it fills them in.
        if sample.own_length and (progress.experts is not None or name not in self._aborted):
            sample.note_experts(0, self._routing.read(progress.experts, len(sample.context) + sample.own_length - 1))

    async def abort(self, names: Collection[str] | None) -> None:
        """Abort these requests, or all if None, and return once each has been answered."""
        tasks = {name: task for name, task in self._running.items() if names is None or name in names}
        self._aborted.update(tasks)
        while tasks := {name: task for name, task in tasks.items() if not task.done()}:
            await self.backend.abort(list(tasks))
            await asyncio.wait(tasks.values(), timeout=_ABORT_RETRY_SECONDS)

    async def prefilled_tokens(self) -> int:
        return self._prefilled_tokens


async def serve(connection: Connection) -> None:
    server, loop, tasks = Server(), asyncio.get_running_loop(), set[asyncio.Task[None]]()

    async def answer(number: int, method: str, arguments: tuple[Any, ...]) -> None:
        reply: tuple[Any, HpoError | None]
        try:
            reply = await getattr(server if hasattr(server, method) else server.backend, method)(*arguments), None
        except HpoError as error:
            reply = None, error
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            reply = None, WorkerError(f"The engine failed in {method}: {type(error).__name__}: {error}")
        connection.send((number, *reply))

    def start(message: tuple[int, str, tuple[Any, ...]]) -> None:
        task = loop.create_task(answer(*message))
        tasks.add(task)
        task.add_done_callback(tasks.discard)

    def read() -> None:  # Runs on a thread, to notice the parent's exit even while the engine is starting.
        try:
            with suppress(EOFError, ConnectionError):
                while True:
                    loop.call_soon_threadsafe(start, connection.recv())
        except Exception:
            traceback.print_exc()
        os._exit(1)

    threading.Thread(target=read, daemon=True).start()
    await asyncio.Event().wait()


if __name__ == "__main__":
    os.set_inheritable(int(sys.argv[1]), False)
    # However this process ends, its pipe to this shell closes. The shell then removes the engine's processes and files.
    script = 'read _; kill -KILL -"$1" 2>/dev/null; sleep 1; rm -rf "$2"'
    command = ["sh", "-c", script, "sh", str(os.getpid()), sys.argv[2]]
    guard = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
    asyncio.run(serve(Connection(int(sys.argv[1]))))
