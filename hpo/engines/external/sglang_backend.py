"""The SGLang backend. It calls the `Engine`'s tokenizer manager, which has an async form of each call."""

import asyncio
import base64
import json
import pickle
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import sglang
import torch
from sglang.srt.managers import io_struct
from torch.multiprocessing.reductions import rebuild_cuda_tensor

from hpo.engines.engine import SamplingParams
from hpo.engines.external.backend import Backend, Progress
from hpo.engines.external.launch import SGLANG_HOOKS, Launch
from hpo.engines.external.transport import DEVICE_ARGUMENT, CudaHandles, SharedFile, Shipment
from hpo.errors import ConfigError, EngineError
from hpo.images.picture import Picture
from hpo.images.token_ids import by_key, with_placeholders

_WORTH_PRIMING = 64  # In prompt tokens. For shorter prompts, an extra pass costs more than prefilling each sample.
_IDLE_SECONDS = 60
# The memory that only generation needs. CUDA graphs are released only with SGLANG_MEMORY_SAVER_CUDA_GRAPH=1.
_CACHE_TAGS = ["kv_cache", "cuda_graph"]


async def start(launch: Launch) -> Backend:
    try:
        return SGLangBackend(sglang.Engine(**launch.arguments), launch)
    except (AssertionError, TypeError, ValueError) as error:
        raise ConfigError(f"SGLang refuses its settings: {error}") from error


@dataclass(frozen=True)
class _CudaTensor:
    """A CUDA IPC handle that becomes the tensor when it is unpickled, as with torch's own reduction."""

    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return rebuild_cuda_tensor, self.arguments


def payloads(shipment: CudaHandles) -> list[bytes]:
    """Pickle each rank's handles, replacing the GPU's index with its index in the engine's process."""
    return [
        pickle.dumps(
            [
                (name, _CudaTensor((*each[:DEVICE_ARGUMENT], rank, *each[DEVICE_ARGUMENT + 1 :])))
                for name, each in zip(shipment.names, handles, strict=True)
            ]
        )
        for rank, handles in enumerate(shipment.by_gpu.values())
    ]


def _checked(action: str, reply: Any) -> None:
    """Raise if SGLang refused the action, which it reports only in its return value."""
    success, message = reply[:2] if isinstance(reply, tuple) else (reply.success, reply.message)
    if not success:
        raise EngineError(f"SGLang refused to {action}: {message}")


class SGLangBackend(Backend):
    def __init__(self, engine: Any, launch: Launch) -> None:
        self._engine, self._manager, self._launch = engine, engine.tokenizer_manager, launch
        # Per-request seeds need SGLang's slower sampler, so they are sent only in its deterministic mode.
        self._takes_seeds = launch.arguments.get("enable_deterministic_inference", False)
        self._processed = lru_cache(maxsize=8)(self._process)  # The requests of a group arrive together.
        self._arriving: dict[tuple[int, ...], list[asyncio.Event]] = {}

    async def _inputs(self, prompt: list[int], images: Sequence[Picture]) -> dict[str, Any]:
        """Return a request's ids and pixels. Given a processor's output, SGLang does not tokenise the prompt again."""
        if not images:
            return {"input_ids": prompt}
        assert self._launch.images is not None
        ids = np.array(prompt)
        # SGLang finds pictures by their placeholder, so it must not see one that the policy has sampled.
        ids[ids == images[0].placeholder_id] = self._launch.images.neutral_id
        pixels = await asyncio.to_thread(self._processed, tuple(images))
        plain = with_placeholders(ids, by_key(images)).tolist()
        return {"input_ids": plain, "image_data": [{"format": "processor_output", **pixels}]}

    def _process(self, images: tuple[Picture, ...]) -> dict[str, Any]:
        assert self._launch.images is not None
        return dict(self._launch.images.processor(images=[[each.to_pil() for each in images]], return_tensors="pt"))

    async def _prime(self, prompt: list[int], images: Sequence[Picture] = ()) -> int:
        """Cache a prompt that several requests share, since SGLang shares nothing within one prefill batch.

        The first request to arrive does this prefill, and gets the number of tokens computed. The others get 0.
        """
        if len(prompt) < _WORTH_PRIMING or self._launch.arguments["disable_radix_cache"]:
            return 0
        key = tuple(prompt)
        if key in self._arriving:
            self._arriving[key].append(done := asyncio.Event())
            await done.wait()
            return 0
        followers = self._arriving[key] = []
        try:
            await asyncio.sleep(0.005)
            if not followers:
                return 0
            inputs = await self._inputs(prompt, images)
            result = await self._engine.async_generate(**inputs, sampling_params={"max_new_tokens": 0})
            return len(prompt) - result["meta_info"].get("cached_tokens", 0)
        finally:
            for done in self._arriving.pop(key):
                done.set()

    async def generate(
        self,
        name: str,
        prompt: list[int],
        params: SamplingParams,
        wants_experts: bool = False,
        images: Sequence[Picture] = (),
    ) -> AsyncGenerator[Progress, None]:
        sampling = {
            "max_new_tokens": params.max_tokens,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "top_k": params.top_k if params.top_k > 0 else -1,
            "stop_token_ids": sorted(params.stop_token_ids),
            **({"sampling_seed": params.seed} if self._takes_seeds else {}),
        }
        request = io_struct.GenerateReqInput(
            **await self._inputs(prompt, images),
            sampling_params=sampling,
            return_logprob=True,
            rid=name,
            stream=bool(params.stop),
            return_routed_experts=wants_experts,
        )
        seen = 0
        try:
            primed = await self._prime(prompt, images)
            async for result in self._manager.generate_request(request, None):
                about = result["meta_info"]
                new, ending = about.get("output_token_logprobs", [])[seen:], about["finish_reason"]
                seen += len(new)
                if ending and seen != about["completion_tokens"]:
                    raise EngineError(f"SGLang gave {seen} log-probs for {about['completion_tokens']} tokens.")
                reason = ending and (ending.get("message") or ending["type"])
                cached = about.get("cached_tokens", 0) - primed
                encoded = about.get("routed_experts")
                experts = np.frombuffer(base64.b64decode(encoded), np.int32) if encoded else None
                yield Progress([entry[1] for entry in new], [entry[0] for entry in new], reason, cached, experts)
        except ValueError as error:
            raise EngineError(f"SGLang refuses a request: {error}") from error

    async def abort(self, names: list[str]) -> None:
        for name in names:
            self._manager.abort_request(name)

    async def _flush_when_idle(self) -> None:
        """Flush the cache once idle. SGLang answers a request before releasing it, and frees nothing until then."""
        _checked("flush its prefix cache", await self._manager.flush_cache(timeout_s=_IDLE_SECONDS))

    async def sleep(self) -> None:
        await self._flush_when_idle()
        request = io_struct.ReleaseMemoryOccupationReqInput(tags=[*_CACHE_TAGS, "weights"])
        await self._manager.release_memory_occupation(request, None)

    async def wake_weights(self) -> None:
        await self._manager.resume_memory_occupation(io_struct.ResumeMemoryOccupationReqInput(tags=["weights"]), None)

    async def wake_cache(self) -> None:
        await self._manager.resume_memory_occupation(io_struct.ResumeMemoryOccupationReqInput(tags=_CACHE_TAGS), None)

    async def begin_update(self) -> None:
        _checked(
            "begin a weight update", await self._manager.begin_weight_update(io_struct.BeginWeightUpdateReqInput())
        )

    async def load(self, shipment: Shipment) -> None:
        if isinstance(shipment, SharedFile):
            await self._call_hook("load_shared_file", shipment.path)
        else:
            await self._send(payloads(shipment), load_format=None)

    async def _call_hook(self, hook: str, argument: str) -> None:
        """Run a hook as a custom weight loader, SGLang's only route to the model. `argument` goes as a weight name."""
        payload = pickle.dumps([(argument, torch.zeros(1))])
        await self._send([payload] * self._launch.arguments["tp_size"], f"{SGLANG_HOOKS}.{hook}")

    async def _send(self, by_rank: list[bytes], load_format: str | None) -> None:
        request = io_struct.UpdateWeightsFromTensorReqInput(
            serialized_named_tensors=by_rank, load_format=load_format, flush_cache=False
        )
        _checked("take weights", await self._manager.update_weights_from_tensor(request, None))

    async def end_update(self) -> None:
        if self._launch.images:
            await self._call_hook("forget_images", "all")
        _checked("end a weight update", await self._manager.end_weight_update(io_struct.EndWeightUpdateReqInput()))
        await self._flush_when_idle()

    async def run_on_model(self, function: str) -> list[Any]:
        await self.begin_update()
        await self._call_hook("run_on_model", f"{function} {self._launch.folder}")
        await self.end_update()
        ranks = range(self._launch.arguments["tp_size"])
        return [json.loads((self._launch.folder / f"result-{rank}.json").read_text()) for rank in ranks]
