"""Starting a job's workers and its engine on Ray."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

from hpo.config.schema import Config
from hpo.engines import Engine, EngineSetup
from hpo.engines.relay import WeightReceiver, WeightSender
from hpo.engines.replica import RolloutWorker
from hpo.engines.replicated import DistantEngine, ReplicatedEngine
from hpo.errors import ConfigError
from hpo.plan.layout import Layout, Pool
from hpo.plan.roles import role_spec
from hpo.plugins import ShippedCode
from hpo.single_controller import WorkerGroup
from hpo.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from hpo.single_controller.ray.cluster import connected
from hpo.single_controller.ray.watchdog import interrupted_by
from hpo.trainer.launcher import Launcher
from hpo.workers.file_checker import FileChecker
from hpo.workers.node import NodeWorker


class RayLauncher(Launcher):
    def __init__(self, config: Config, layout: Layout, resources: ExitStack) -> None:
        super().__init__(config, layout, resources)
        resources.enter_context(connected(layout.cluster, config.ray_kwargs.init_arguments, layout.workers))
        # All pools first, the one with the widest nodes ahead, so that a shortage shows before anything starts.
        by_width = sorted(layout.pools, key=lambda pool: -pool.workers_per_node)
        reserved = {pool: self._reserve(pool) for pool in by_width}
        plugins = [ShippedCode.of(source) for source in config.plugins]
        node = RayClassWithInitArgs(NodeWorker, layout, config.trainer.seed, Path.cwd(), plugins)
        self._nodes: dict[Pool, RayWorkerGroup] = {}
        for pool, places in reserved.items():
            self._nodes[pool] = RayWorkerGroup(places, node)
            resources.callback(self._nodes[pool].shutdown)

    def _reserve(self, pool: Pool) -> RayResourcePool:
        places = RayResourcePool(
            [pool.workers_per_node] * pool.nodes,
            use_gpu=self._layout.device == "cuda",
            name_prefix=pool.name,
            max_colocate_count=1,  # Roles share a pool by sharing its processes.
            distinct_nodes=True,
            timeout=self._config.trainer.placement_timeout,
        )
        self._resources.callback(places.release)
        try:
            places.get_placement_groups()
        except ConfigError as error:
            raise ConfigError(
                f"{error}\nCheck {pool.name}.nnodes and {pool.name}.n_gpus_per_node. "
                "If the cluster is still growing, raise trainer.placement_timeout."
            ) from None
        return places

    def start(self, role: str, worker_class: type, *arguments: Any) -> RayWorkerGroup:
        return self._nodes[self._layout.roles[role].pool].colocate(worker_class, self._config, self._layout, *arguments)

    def start_engine(self, setup: EngineSetup, actor: WorkerGroup | None) -> Engine:
        if actor is None:
            pool = self._nodes[self._layout.engine_pool]
            return ReplicatedEngine(setup, pool.colocate(RolloutWorker, self._config, self._layout, None, False))
        if not self._layout.engine_is_apart:
            return ReplicatedEngine(setup, self.start("actor", RolloutWorker, actor))
        replicas, receiver = (
            self._nodes[self._layout.engine_pool].colocate(worker_class, self._config, self._layout)
            for worker_class in (RolloutWorker, WeightReceiver)
        )
        return DistantEngine(setup, replicas, self.start("actor", WeightSender), receiver)

    def first_damage(self, folder: Path, checksums: Mapping[str, int]) -> str | None:
        """Verify the files on the actor's ranks, so that a checkpoint does not all pass through one machine."""
        pool = self._layout.roles["actor"].pool
        self._check_seen(pool, folder)  # Otherwise a checkpoint that a node cannot see would count as damaged.
        checker = self._nodes[pool].colocate(FileChecker)
        files = list(checksums.items())
        shares = [dict(files[rank :: pool.workers]) for rank in range(pool.workers)]
        return next(filter(None, checker.first_damage([folder] * pool.workers, shares)), None)

    def check_shared(self, folder: Path) -> None:
        pools = {placement.pool for role, placement in self._layout.roles.items() if role_spec(role).is_trained}
        with tempfile.NamedTemporaryFile(dir=folder, prefix=".probe-") as probe:
            for pool in pools:
                self._check_seen(pool, Path(probe.name))

    def _check_seen(self, pool: Pool, path: Path) -> None:
        if False in (seen := self._nodes[pool].sees(path)):
            raise ConfigError(
                f"Rank {seen.index(False)} of the pool {pool.name} does not see {path.parent}. "
                "trainer.default_local_dir and any checkpoint to resume must be on a file system that all nodes share."
            )

    def watching(self) -> AbstractContextManager[None]:
        return interrupted_by([death for nodes in self._nodes.values() for death in nodes.deaths])

    @contextmanager
    def profiling(self, folder: Path) -> Iterator[None]:
        trainer = self._config.trainer
        for nodes in self._nodes.values():
            nodes.start_profile(trainer.profile_contents, () if trainer.profile_all_ranks else trainer.profile_ranks)
        yield  # After a failure there is no trace: a rank that waits in a collective could not write one.
        for pool, nodes in self._nodes.items():
            nodes.stop_profile(folder, pool.name)
