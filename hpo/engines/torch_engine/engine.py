"""The `Engine` interface around a `Batcher`, which computes on a thread so that the event loop stays free."""

import asyncio
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from torch import Tensor

from hpo.engines.engine import (
    NO_IMAGES,
    Engine,
    EngineSetup,
    Generation,
    GenerationRequest,
    engine_dtype,
    register_engine,
)
from hpo.engines.sample import Sample
from hpo.engines.torch_engine.batcher import Batcher
from hpo.engines.torch_engine.decoders import PlainDecoder, SharedPrefixDecoder
from hpo.engines.torch_engine.kv_cache import cache_budget
from hpo.engines.torch_engine.small_batch_matmul import use_small_batch_matmul
from hpo.engines.torch_engine.weight_copy import WeightCopy
from hpo.errors import ConfigError, EngineError
from hpo.models.image_encoder import ImageEncoder
from hpo.models.loading import is_packed, load_model, load_skeleton, own_device
from hpo.models.routing import routers_of
from hpo.plan.budgets import GIB
from hpo.runtime.cpu_tuning import release_cpu_threads
from hpo.runtime.out_of_memory import on_out_of_memory

_FOR_LESS_CACHE = "Lower actor_rollout_ref.rollout.kv_cache_gib, max_num_seqs or max_num_batched_tokens."
_FOR_LESS_BESIDE = "Set actor_rollout_ref.actor.fsdp_config.param_offload and optimizer_offload, or use vllm or sglang."


@register_engine("torch")
class TorchEngine(Engine):
    takes_images = True

    def __init__(self, setup: EngineSetup) -> None:
        super().__init__(setup)
        rollout = setup.config.actor_rollout_ref.rollout
        self._copy = _own_copy(setup)
        self.model = self._copy.model if self._copy else setup.actor_model
        self._linears = use_small_batch_matmul(self.model, packs=True)
        self.reproducible = self.model.device.type == "cpu"
        budget = cache_budget(rollout, self.model.device)
        self._images = ImageEncoder.of(self.model, setup.config.actor_rollout_ref.model, setup.config.data)
        self.batcher = Batcher(
            SharedPrefixDecoder(self.model, budget, rollout.max_num_seqs, rollout.enable_prefix_caching, self._images)
            if is_packed(self.model)
            else PlainDecoder(self.model, budget),
            partial(setup.tokenizer.decode, skip_special_tokens=False, clean_up_tokenization_spaces=False),
            rollout.max_num_seqs,
            rollout.max_num_batched_tokens,
            rollout.enable_prefix_caching,
        )
        self._thread = ThreadPoolExecutor(1, "hpo-engine")
        self._batcher_lock = asyncio.Lock()
        self._open: dict[Sample, asyncio.Future[Generation]] = {}
        self._arrived: list[Sample] = []
        self._cancelled: set[Sample] = set()
        self._driver: asyncio.Task[None] | None = None
        self._paused = False
        self._failure: Exception | None = None

    async def generate(self, request: GenerationRequest) -> Generation:
        if self._failure:
            raise self._failure
        sample = Sample(request)
        self._check(sample)
        future = self._open[sample] = asyncio.get_running_loop().create_future()
        self._arrived.append(sample)
        self._start_driver()
        try:
            return await future
        except asyncio.CancelledError:
            self._open.pop(sample, None)
            self._cancelled.add(sample)
            raise

    def _check(self, sample: Sample) -> None:
        if not len(sample.context) or sample.room < 1:
            raise EngineError("A request needs at least one prompt token, and room for at least one new token.")
        if sample.request.images and self._images is None:
            raise EngineError(NO_IMAGES)
        decoder = self.batcher.decoder
        if (needed := decoder.footprint([sample])) > decoder.budget_bytes:
            raise EngineError(
                f"One sample of up to {len(sample.context) + sample.room:,} tokens needs {needed / GIB:.3g} GiB "
                "of KV cache, which is over the budget. Raise actor_rollout_ref.rollout.kv_cache_gib."
            )
        if sample.request.wants_experts:
            try:
                routers_of(self.model)
            except ConfigError as error:  # Within a step, this would fail all the other requests too.
                raise EngineError(str(error)) from error

    async def abort(self, request_ids: Collection[str] | None = None) -> None:
        async with self._batcher_lock:
            ending = [s for s in self._open if request_ids is None or s.request.request_id in request_ids]
            self._cancelled.update(ending)
            self._answer(ending)

    async def pause(self) -> None:
        self._paused = True
        if self._driver:
            await asyncio.wait([self._driver])
        self._drop_packed_weights()  # Training needs their room.

    async def resume(self) -> None:
        self._paused = False
        self._start_driver()

    async def load_weights(self, buckets: Iterable[Mapping[str, Tensor]], version: int) -> None:
        async with self._batcher_lock:
            if self._copy:
                with on_out_of_memory("for the torch engine's copy of the weights", _FOR_LESS_BESIDE):
                    self._copy.load(buckets)
            self._update_batcher()
            self.batcher.forget_cache()
            self._drop_packed_weights()
            self.version = version

    async def sleep(self) -> None:
        async with self._batcher_lock:
            self._update_batcher()
            self.batcher.forget_cache(free_memory=True)
            self._drop_packed_weights()
            if self._copy:
                self._copy.release()

    async def wake(self) -> None:
        """Do nothing, since the cache grows again as requests need it."""

    async def close(self) -> None:
        await self.pause()
        await self.abort()
        self._thread.shutdown()

    def _drop_packed_weights(self) -> None:
        for linear in self._linears:
            linear.forget()

    def _start_driver(self) -> None:
        # The task starts on the event loop's next turn, so it sees every request that was made on this turn.
        if self._driver is None or self._driver.done():
            self._driver = asyncio.create_task(self._drive())

    async def _drive(self) -> None:
        try:
            while self._open and not self._paused:
                async with self._batcher_lock:
                    self._update_batcher()
                    if self._copy and not self._copy.is_loaded:
                        raise EngineError("The engine has no weights. After sleep it needs load_weights.")
                    if self._open:
                        step = self._thread.submit(self.batcher.step, self.version)
                        with on_out_of_memory("in the torch engine", _FOR_LESS_CACHE):
                            self._answer(await asyncio.wrap_future(step))
            self._thread.submit(release_cpu_threads)
        except Exception as error:
            self._failure = error
            for future in self._open.values():
                if not future.done():
                    future.set_exception(error)
            self._open.clear()

    def _update_batcher(self) -> None:
        """Give the batcher the requests that arrived or were cancelled while it was busy."""
        self.batcher.add(self._arrived)
        if self._cancelled:
            self.batcher.drop(self._cancelled)
        self._arrived, self._cancelled = [], set()

    def _answer(self, samples: Iterable[Sample]) -> None:
        for sample in samples:
            future = self._open.pop(sample, None)
            if future is not None and not future.done():
                future.set_result(sample.result())


def _own_copy(setup: EngineSetup) -> WeightCopy | None:
    """Return a copy of the weights for the engine, or None if it can decode from the actor's own."""
    roles, actor = setup.config.actor_rollout_ref, setup.actor_model
    dtype = engine_dtype(setup.config, setup.layout)
    if actor is not None and actor.dtype == dtype:
        return None
    return WeightCopy(
        (load_skeleton if setup.weights_follow else load_model)(roles.model, dtype), own_device(setup.layout.device)
    )
