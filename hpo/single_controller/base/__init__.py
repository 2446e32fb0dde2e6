"""What every launcher has in common."""

from hpo.single_controller.base.worker import Worker
from hpo.single_controller.base.worker_group import GroupFuture, WorkerGroup

__all__ = ["GroupFuture", "Worker", "WorkerGroup"]
