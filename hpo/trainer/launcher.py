"""Where a job's workers and its engine are started: here, in the controller's process."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from hpo.checksums import first_damage
from hpo.config.schema import Config
from hpo.engines import Engine, EngineSetup, get_engine_cls
from hpo.plan.layout import Layout
from hpo.runtime.profiler import StepProfiler
from hpo.single_controller import InlineWorkerGroup, WorkerGroup


class Launcher:
    """Runs a job of one worker. What it starts ends with `resources`."""

    def __init__(self, config: Config, layout: Layout, resources: ExitStack) -> None:
        self._config, self._layout, self._resources = config, layout, resources

    def start(self, role: str, worker_class: type, *arguments: Any) -> WorkerGroup:
        workers = InlineWorkerGroup(worker_class, self._config, self._layout, *arguments)
        self._resources.callback(workers.shutdown)
        return workers

    def start_engine(self, setup: EngineSetup, actor: WorkerGroup | None) -> Engine:
        return get_engine_cls(self._layout.engine)(replace(setup, actor_model=actor and actor.policy()))

    def check_shared(self, folder: Path) -> None:
        """Raise unless the workers that read or write checkpoints all see `folder`."""

    def first_damage(self, folder: Path, checksums: Mapping[str, int]) -> str | None:
        """Say what is wrong with the first of a checkpoint's files that does not have its checksum."""
        return first_damage(folder, checksums)

    def watching(self) -> AbstractContextManager[None]:
        """Return a context that is interrupted when a worker dies."""
        return nullcontext()

    @contextmanager
    def profiling(self, folder: Path) -> Iterator[None]:
        """Have each worker's process write a profiler trace of the block."""
        profiler = StepProfiler(self._layout.device, self._config.trainer.profile_contents)
        try:
            yield
        finally:
            profiler.stop(folder / "trainer-0.json.gz")


def launcher_for(config: Config, layout: Layout, resources: ExitStack) -> Launcher:
    if layout.launcher == "inline":
        return Launcher(config, layout, resources)
    from hpo.trainer.ray_launcher import RayLauncher  # Only now, because it imports Ray.

    return RayLauncher(config, layout, resources)
