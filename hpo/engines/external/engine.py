"""The `Engine` interface around a process that runs vLLM or SGLang."""

import asyncio
import tempfile
from collections.abc import Collection
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from hpo.engines.engine import (
    NO_IMAGES,
    Engine,
    EngineSetup,
    Generation,
    GenerationRequest,
    StopReason,
    engine_dtype,
    register_engine,
)
from hpo.engines.external import checksums
from hpo.engines.external.launch import prepare_launch
from hpo.engines.external.process import ServerProcess
from hpo.engines.external.transport import Transport
from hpo.engines.sample import Sample
from hpo.engines.weights import Buckets, complete, shapes_of
from hpo.errors import EngineError, WorkerError
from hpo.models.loading import load_skeleton, own_device


def open_transport(setup: EngineSetup) -> tuple[Transport, Any]:
    """Return the weight transport and the model's skeleton. All workers of a replica must call this together."""
    skeleton = load_skeleton(setup.config.actor_rollout_ref.model, engine_dtype(setup.config, setup.layout))
    return Transport(setup, skeleton, own_device(setup.layout.device)), skeleton


@dataclass(eq=False)
class _Call:
    request_id: str
    name: str = ""  # The name of its latest request to the engine. Resuming after a pause sends a new one.
    is_aborted: bool = False
    may_go_on: asyncio.Event = field(default_factory=asyncio.Event)


@register_engine("vllm")
@register_engine("sglang")
class ExternalEngine(Engine):
    """An engine that runs vLLM or SGLang in another process.

    A pause aborts the running requests, and resuming sends them again with their tokens so far. So each request to the
    process sees one version of the weights, and the engine is idle whenever the weights change.
    """

    takes_images = True

    def __init__(self, setup: EngineSetup) -> None:
        super().__init__(setup)
        self._transport, skeleton = open_transport(setup)
        self._shapes = shapes_of(skeleton)
        self.check = checksums.WeightCheck(
            skeleton, setup.config.actor_rollout_ref.rollout.tensor_model_parallel_size, setup.shows_images
        )
        with ExitStack() as resources:
            folder = Path(resources.enter_context(tempfile.TemporaryDirectory(prefix="hpo-engine-")))
            launch = prepare_launch(setup, skeleton, self._transport.gpus, folder)
            run_directory = Path(setup.config.trainer.default_local_dir).expanduser()
            log = (run_directory if run_directory.is_dir() else folder) / f"engine-{setup.replica}.log"
            self.server = resources.enter_context(closing(ServerProcess(launch, log)))
            self.server.call("start", launch, setup.tokenizer).result()
            self._resources = resources.pop_all()
        self._calls: set[_Call] = set()
        self._numbers = count()
        self._is_paused = False
        self._has_weights = launch.arguments["load_format"] != "dummy"
        self._asleep: set[str] = set()

    async def _ask(self, method: str, *arguments: Any) -> Any:
        return await asyncio.wrap_future(self.server.call(method, *arguments))

    async def generate(self, request: GenerationRequest) -> Generation:
        if not len(request.prompt_ids) or request.params.max_tokens < 1:
            raise EngineError("A request needs at least one prompt token, and room for at least one new token.")
        if request.images and not self.setup.shows_images:
            raise EngineError(NO_IMAGES)
        call, result = _Call(request.request_id), None
        self._calls.add(call)
        try:
            while not call.is_aborted and (result is None or result.stop_reason is StopReason.ABORT):
                if self._is_paused:
                    call.may_go_on.clear()
                    await call.may_go_on.wait()
                    continue
                if not self._has_weights:
                    raise EngineError("The engine has no weights. After sleep it needs load_weights.")
                call.name = f"{next(self._numbers):012}"  # Fixed width, since SGLang aborts by name prefix.
                result = await self._ask("generate", call.name, request, result, self.version)
            return result or Sample(request).result()
        except asyncio.CancelledError:
            with suppress(WorkerError):
                self.server.call("abort", {call.name})
            raise
        finally:
            self._calls.remove(call)

    async def abort(self, request_ids: Collection[str] | None = None) -> None:
        ending = [call for call in self._calls if request_ids is None or call.request_id in request_ids]
        for call in ending:
            call.is_aborted = True
            call.may_go_on.set()
        await self._ask("abort", {call.name for call in ending})

    async def pause(self) -> None:
        self._is_paused = True
        await self._ask("abort", None)

    async def resume(self) -> None:
        await self._wake("weights")
        await self._wake("cache")  # Wake the cache last, once the weight buckets have been freed.
        self._is_paused = False
        for call in self._calls:
            call.may_go_on.set()

    async def load_weights(self, buckets: Buckets, version: int) -> None:
        await self._wake("weights")
        self._has_weights = False
        await self._ask("begin_update")
        try:
            for stored in self._transport.to_ship(complete(buckets, self._shapes)):
                self.check.note(stored)
                with self._transport.shipping(stored) as shipment:
                    await self._ask("load", shipment)
        except EngineError:
            self.check.forget()
            with suppress(EngineError, WorkerError):  # End the failed update, so that the next one can begin.
                await self._ask("end_update")
            raise
        await self._ask("end_update")
        self.check.verify(await self.run_on_model(f"{checksums.__name__}:of_model"))
        self._has_weights, self.version = True, version

    async def run_on_model(self, function: str) -> list[Any]:
        """While paused, call `module:function` with the model of each of the engine's ranks."""
        return await self._ask("run_on_model", function)

    async def sleep(self) -> None:
        if not self._asleep:
            await self._ask("sleep")
            self._asleep, self._has_weights = {"weights", "cache"}, False

    async def wake(self) -> None:
        await self._wake("weights")

    async def _wake(self, part: str) -> None:
        self._transport.release_memory()
        if part in self._asleep:
            await self._ask(f"wake_{part}")
            self._asleep.remove(part)

    async def close(self) -> None:
        self._resources.close()
