"""The first worker in each of Ray's processes. It sets the process up like the controller's."""

import os
import socket
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import torch

from hpo.config.gpus import OTHER_BUILDS, gpu_problem
from hpo.errors import ConfigError
from hpo.plan.layout import Layout
from hpo.plugins import ShippedCode
from hpo.runtime.determinism import make_torch_deterministic
from hpo.runtime.profiler import StepProfiler
from hpo.seeding import seed_global_generators
from hpo.single_controller.base import Worker
from hpo.single_controller.base.decorator import Dispatch, register


def check_gpu(layout: Layout) -> None:
    """Raise unless this process can run the job on its GPU. The controller could not see a cluster's GPUs."""
    if problem := gpu_problem() or _failure_of_a_kernel() or layout.obstacle_on(torch.cuda.get_device_capability()):
        raise ConfigError(f"On {socket.gethostname()}: {problem}")


def _failure_of_a_kernel() -> str | None:
    """Launch a kernel, and say why if that fails: torch may lack code for the GPU, or another process may hold it."""
    try:
        torch.ones(1, device="cuda").add_(1).item()
    except (RuntimeError, AssertionError) as error:  # A build without CUDA raises the second.
        reason = str(error).strip().partition("\n")[0]
        advice = "See with `nvidia-smi` that the GPU is there, and that no other process holds it."
        if "no kernel image" in reason:
            advice = f"Install a build that supports {torch.cuda.get_device_name()} from {OTHER_BUILDS}."
        return f"torch {torch.__version__} cannot compute on the GPU ({reason}). {advice}"
    return None


class NodeWorker(Worker):
    def __init__(self, layout: Layout, seed: int, working_directory: Path, plugins: list[ShippedCode]) -> None:
        with suppress(OSError):  # A node that lacks it can still use absolute paths and hub names.
            os.chdir(working_directory)
        for plugin in plugins:
            plugin.load()
        seed_global_generators(seed, "start")
        if layout.device == "cpu":
            make_torch_deterministic()
        else:
            check_gpu(layout)
        self._device = layout.device

    @register(Dispatch.ONE_TO_ALL)
    def start_profile(self, contents: Collection[str] = (), ranks: Collection[int] = ()) -> None:
        self._profiler = StepProfiler(self._device, contents) if self.rank in ranks or not ranks else None

    @register(Dispatch.ONE_TO_ALL)
    def stop_profile(self, folder: Path, pool: str) -> None:
        if self._profiler:
            self._profiler.stop(folder / f"{pool}-{self.rank}.json.gz")

    @register(Dispatch.ONE_TO_ALL)
    def sees(self, path: Path) -> bool:
        with suppress(OSError):
            return path in path.parent.iterdir()  # Listing the folder gets past what NFS has cached of it.
        return False
