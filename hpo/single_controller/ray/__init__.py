"""The launcher for several workers, each a Ray actor on one node or many. The names are verl's."""

from hpo.single_controller.ray.resource_pool import RayResourcePool
from hpo.single_controller.ray.worker_group import RayClassWithInitArgs, RayWorkerGroup

__all__ = ["RayClassWithInitArgs", "RayResourcePool", "RayWorkerGroup"]
