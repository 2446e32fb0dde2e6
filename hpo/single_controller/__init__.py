"""Worker groups: the controller calls one method, and every worker runs it on its share of the arguments."""

from hpo.single_controller.base import Worker, WorkerGroup
from hpo.single_controller.inline import InlineWorkerGroup

__all__ = ["InlineWorkerGroup", "Worker", "WorkerGroup"]
