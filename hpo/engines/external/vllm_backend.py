"""vLLM, through `AsyncLLM` and its API for weight transfer."""

import asyncio
import base64
import pickle
from collections.abc import AsyncGenerator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import vllm
from vllm.config import WeightTransferConfig
from vllm.distributed.weight_transfer.base import WeightTransferInitRequest, WeightTransferUpdateRequest
from vllm.exceptions import VLLMClientError
from vllm.multimodal.inputs import PlaceholderRange
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM

from hpo.engines.engine import SamplingParams
from hpo.engines.external.backend import Backend, Progress
from hpo.engines.external.images import ImageSetup
from hpo.engines.external.launch import Launch
from hpo.engines.external.transport import SharedFile, Shipment
from hpo.errors import ConfigError, EngineError
from hpo.images.picture import Picture
from hpo.images.token_ids import by_key, spans_of, with_placeholders

_pixels_of = lru_cache(maxsize=64)(Picture.to_pil)  # The requests of a group arrive together.


async def start(launch: Launch) -> Backend:
    transfer = WeightTransferConfig(**launch.arguments["weight_transfer_config"])
    try:
        arguments = vllm.AsyncEngineArgs(**launch.arguments | {"weight_transfer_config": transfer})
        arguments.create_engine_config()
    except (TypeError, ValueError) as error:
        raise ConfigError(f"vLLM refuses its settings: {error}") from error
    engine = AsyncLLM.from_engine_args(arguments)
    await engine.init_weight_transfer_engine(WeightTransferInitRequest({}))
    return VLLMBackend(engine, launch.images)


def update_info(shipment: Shipment) -> dict[str, Any]:
    if isinstance(shipment, SharedFile):
        return {"path": shipment.path}
    handles = [dict(zip(shipment.by_gpu, each, strict=True)) for each in zip(*shipment.by_gpu.values(), strict=True)]
    described = {"names": shipment.names, "dtype_names": shipment.dtypes, "shapes": shipment.shapes}
    return described | {"ipc_handles_pickled": base64.b64encode(pickle.dumps(handles)).decode()}


class VLLMBackend(Backend):
    def __init__(self, engine: Any, images: ImageSetup | None = None) -> None:
        self._engine, self._images = engine, images
        on_cpu = engine.vllm_config.device_config.device_type == "cpu"
        self._can_sleep = engine.model_config.enable_sleep_mode or on_cpu
        self._takes_seeds = not on_cpu  # On CPU, a per-request seed crashes vLLM during a chunked prefill.

    async def generate(
        self,
        name: str,
        prompt: list[int],
        params: SamplingParams,
        wants_experts: bool = False,
        images: Sequence[Picture] = (),
    ) -> AsyncGenerator[Progress, None]:
        try:
            sampling = vllm.SamplingParams(
                max_tokens=params.max_tokens,
                temperature=params.temperature,
                top_p=params.top_p,
                top_k=max(params.top_k, 0),
                seed=params.seed if self._takes_seeds else None,
                stop_token_ids=sorted(params.stop_token_ids),
                ignore_eos=True,  # `stop_token_ids` still apply.
                logprobs=0,
                detokenize=False,
                output_kind=RequestOutputKind.DELTA if params.stop else RequestOutputKind.FINAL_ONLY,
            )
            inputs = await self._with_images(np.array(prompt), images) if images else {"prompt_token_ids": prompt}
            async for result in self._engine.generate(inputs, sampling, name):
                (output,) = result.outputs
                tokens = list(output.token_ids)
                log_probs = [each[token].logprob for token, each in zip(tokens, output.logprobs or (), strict=False)]
                experts = output.routed_experts if wants_experts else None
                yield Progress(tokens, log_probs, output.finish_reason, result.num_cached_tokens or 0, experts)
        except (VLLMClientError, ValueError) as error:
            raise EngineError(f"vLLM refuses a request: {error}") from error

    async def _with_images(self, ids: np.ndarray, images: Sequence[Picture]) -> dict[str, Any]:
        """Have vLLM process the pictures alone, and then give it hpo's ids and the pictures' places in them.

        If it looked for the places itself, it would take a placeholder that the policy has sampled for one.
        """
        assert self._images is not None
        alone = {
            "prompt_token_ids": [self._images.placeholder_id] * len(images),
            "multi_modal_data": {"image": await asyncio.to_thread(list, map(_pixels_of, images))},
            "multi_modal_uuids": {"image": [str(picture.key) for picture in images]},
        }
        (inputs,), places = await self._engine.renderer.render_cmpl_async([alone]), []
        for (picture, span), own in zip(spans_of(ids, by_key(images)), inputs["mm_placeholders"]["image"], strict=True):
            if own.get_num_embeds() != picture.tokens:
                raise EngineError(
                    f"vLLM makes {own.get_num_embeds()} tokens of a {picture.width} x {picture.height} image, and the "
                    f"trainer {picture.tokens}. Set the processor by data.mm_processor_kwargs, which reaches both."
                )
            is_image = ids[span.start : span.stop] < 0
            places.append(
                PlaceholderRange(span.start, len(span), None if is_image.all() else torch.from_numpy(is_image))
            )
        plain = with_placeholders(ids, by_key(images)).tolist()
        return {**inputs, "prompt_token_ids": plain, "mm_placeholders": {"image": places}}

    async def abort(self, names: list[str]) -> None:
        await self._engine.abort(names)

    async def sleep(self) -> None:
        if self._can_sleep:
            await self._engine.sleep(level=2)  # Level 2 drops the weights without a host copy, as new ones will come.

    async def wake_weights(self) -> None:
        if self._can_sleep:
            await self._engine.wake_up(["weights"])

    async def wake_cache(self) -> None:
        if self._can_sleep:
            await self._engine.wake_up(["kv_cache"])
        if await self._engine.is_sleeping():
            raise EngineError("vLLM is still asleep after it was woken.")

    async def begin_update(self) -> None:
        await self._engine.start_weight_update()

    async def load(self, shipment: Shipment) -> None:
        await self._engine.update_weights(WeightTransferUpdateRequest(update_info(shipment)))

    async def end_update(self) -> None:
        await self._engine.finish_weight_update()
        if self._images:  # The tower's features outlive the prefix cache.
            await self._engine.reset_mm_cache()
            await self._engine.reset_encoder_cache()
        if not await self._engine.reset_prefix_cache():
            raise EngineError("vLLM did not reset its prefix cache.")

    async def run_on_model(self, function: str) -> list[Any]:
        return await self._engine.collective_rpc("hpo_run_on_model", args=(function,))
