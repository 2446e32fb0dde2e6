"""Hooks that run in each vLLM rank. vLLM imports this module to get the worker extension."""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

from safetensors.torch import load_file
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.distributed.weight_transfer.ipc_engine import IPCWeightTransferEngine
from vllm.model_executor.model_loader.reload import meta as placeholders

from hpo.engines.external.launch import SHARED_MEMORY_BACKEND

# vLLM writes attention's sinks without a loader, so an update would lose them if they were made placeholders.
placeholders.SKIP_TENSORS.add("sinks")
placeholders.SKIP_LOAD_TENSORS.add("sinks")


class WorkerExtension:
    def hpo_run_on_model(self: Any, function: str) -> Any:
        return resolve_name(function)(self.model_runner.get_model())


@dataclass
class _SharedFileUpdate:
    path: str


class _SharedMemoryTransfer(IPCWeightTransferEngine):
    """The CPU's replacement for CUDA handles. The steps before and after the transfer are vLLM's own, as on a GPU."""

    update_info_cls = _SharedFileUpdate

    def start_weight_update(self) -> None:
        # On CPU, vLLM packs a layer's experts only when it builds their kernel, and would leave new ones unpacked.
        for module in self.model.modules():
            if hasattr(getattr(module, "quant_method", None), "moe_kernel"):
                module.quant_method.moe_kernel = None
        super().start_weight_update()

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self.model.load_weights(load_file(self.parse_update_info(update_info).path).items())


WeightTransferEngineFactory.register_engine(SHARED_MEMORY_BACKEND, _SharedMemoryTransfer)
