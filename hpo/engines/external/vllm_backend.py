"""vLLM, through `AsyncLLM` and its API for weight transfer."""

import base64
import pickle
from collections.abc import AsyncGenerator
from typing import Any

import vllm
from vllm.config import WeightTransferConfig
from vllm.distributed.weight_transfer.base import WeightTransferInitRequest, WeightTransferUpdateRequest
from vllm.exceptions import VLLMClientError
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM

from hpo.engines.engine import SamplingParams
from hpo.engines.external.backend import Backend, Progress
from hpo.engines.external.launch import Launch
from hpo.engines.external.transport import SharedFile, Shipment
from hpo.errors import ConfigError, EngineError


async def start(launch: Launch) -> Backend:
    transfer = WeightTransferConfig(**launch.arguments["weight_transfer_config"])
    try:
        arguments = vllm.AsyncEngineArgs(**launch.arguments | {"weight_transfer_config": transfer})
        arguments.create_engine_config()
    except (TypeError, ValueError) as error:
        raise ConfigError(f"vLLM refuses its settings: {error}") from error
    engine = AsyncLLM.from_engine_args(arguments)
    await engine.init_weight_transfer_engine(WeightTransferInitRequest({}))
    return VLLMBackend(engine)


def update_info(shipment: Shipment) -> dict[str, Any]:
    if isinstance(shipment, SharedFile):
        return {"path": shipment.path}
    handles = [dict(zip(shipment.by_gpu, each, strict=True)) for each in zip(*shipment.by_gpu.values(), strict=True)]
    described = {"names": shipment.names, "dtype_names": shipment.dtypes, "shapes": shipment.shapes}
    return described | {"ipc_handles_pickled": base64.b64encode(pickle.dumps(handles)).decode()}


class VLLMBackend(Backend):
    def __init__(self, engine: Any) -> None:
        self._engine = engine
        on_cpu = engine.vllm_config.device_config.device_type == "cpu"
        self._can_sleep = engine.model_config.enable_sleep_mode or on_cpu
        self._takes_seeds = not on_cpu  # On CPU, a per-request seed crashes vLLM during a chunked prefill.

    async def generate(
        self, name: str, prompt: list[int], params: SamplingParams, wants_experts: bool = False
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
            async for result in self._engine.generate({"prompt_token_ids": prompt}, sampling, name):
                (output,) = result.outputs
                tokens = list(output.token_ids)
                log_probs = [each[token].logprob for token, each in zip(tokens, output.logprobs or (), strict=False)]
                experts = output.routed_experts if wants_experts else None
                yield Progress(tokens, log_probs, output.finish_reason, result.num_cached_tokens or 0, experts)
        except (VLLMClientError, ValueError) as error:
            raise EngineError(f"vLLM refuses a request: {error}") from error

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
        if not await self._engine.reset_prefix_cache():
            raise EngineError("vLLM did not reset its prefix cache.")

    async def run_on_model(self, function: str) -> list[Any]:
        return await self._engine.collective_rpc("hpo_run_on_model", args=(function,))
