"""Resolving a job's layout, which on a Ray cluster follows the GPUs that the cluster has."""

from collections.abc import Iterator
from contextlib import contextmanager

from hpo.config.gpus import capability_in_cluster
from hpo.config.schema import Config
from hpo.plan.layout import Layout, cluster_address, resolve_layout


@contextmanager
def placed(config: Config) -> Iterator[Layout]:
    """Yield the layout. If the cluster had to be asked, the connection lasts until the block ends."""
    trainer = config.trainer
    if not (address := cluster_address(config)) or trainer.device == "cpu" or trainer.dry_run:
        yield resolve_layout(config)
        return
    import ray

    from hpo.single_controller.ray import cluster

    with cluster.connected(address, config.ray_kwargs.init_arguments):
        yield resolve_layout(config, cluster.gpus_per_node(), capability_in_cluster(ray.cluster_resources()))
