"""The first worker in each of Ray's processes. It sets the process up like the controller's."""

import os
from contextlib import suppress
from pathlib import Path

from hpo.config.layout import Layout
from hpo.models.determinism import make_torch_deterministic
from hpo.plugins import ShippedCode
from hpo.seeding import seed_global_generators
from hpo.single_controller.base import Worker
from hpo.single_controller.base.decorator import Dispatch, register
from hpo.workers.profiler import StepProfiler


class NodeWorker(Worker):
    def __init__(self, layout: Layout, seed: int, working_directory: Path, plugins: list[ShippedCode]) -> None:
        with suppress(OSError):  # A node that lacks it can still use absolute paths and hub names.
            os.chdir(working_directory)
        for plugin in plugins:
            plugin.load()
        seed_global_generators(seed, "start")
        if layout.device == "cpu":
            make_torch_deterministic()
        self._device = layout.device

    @register(Dispatch.ONE_TO_ALL)
    def start_profile(self) -> None:
        self._profiler = StepProfiler(self._device)

    @register(Dispatch.ONE_TO_ALL)
    def stop_profile(self, folder: Path, pool: str) -> None:
        self._profiler.stop(folder / f"{pool}-{self.rank}.json.gz")

    @register(Dispatch.ONE_TO_ALL)
    def sees(self, path: Path) -> bool:
        with suppress(OSError):
            return path in path.parent.iterdir()  # Listing the folder gets past what NFS has cached of it.
        return False
