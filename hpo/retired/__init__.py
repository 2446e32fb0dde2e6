"""Names of earlier releases that hpo itself no longer uses. Programs reach them through the table in `aliases.py`."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import Tensor, nn

from hpo.batch.batch import Batch
from hpo.checkpoint.shard_files import own_file
from hpo.config.schema import Config
from hpo.models.loading import stored_tensors
from hpo.models.lora import adaptations, base_weights
from hpo.parallel.sharding import local, own_rows
from hpo.plan import roles
from hpo.plan.description import describe
from hpo.plan.layout import Layout
from hpo.plan.passes import Passes
from hpo.plan.run_plan import RunPlan
from hpo.plugins import import_plugins
from hpo.protocol import DataProto
from hpo.trainer.assembly import run_plan

ROLE_KEYS = {role.name: role.key for role in (roles.ACTOR, roles.REFERENCE, roles.CRITIC, roles.REWARD_MODEL)}


def describe_plan(config: Config, layout: Layout, passes: Passes) -> str:
    return describe(RunPlan(config, layout, passes))


def run(config: Config, layout: Layout, passes: Passes) -> dict[str, float]:
    import_plugins(config.plugins)
    return run_plan(RunPlan(config, layout, passes))


def trained_values(batch: DataProto, column: str) -> Any:
    return Batch.of(batch).trained_values(column)


def merged_weights(model: Any, gather: Callable[[Tensor], Tensor]) -> Iterator[tuple[str, Tensor]]:
    changes = adaptations(model)
    for name, stored in base_weights(model).items():
        weight = gather(stored)
        if change := changes.get(name):
            weight = change._replace(down=gather(change.down), up=gather(change.up)).merge(weight, ..., weight.dtype)
        yield name, weight


def write_shards(stem: Path, tensors: Mapping[str, Tensor], like: Tensor) -> None:
    if file := own_file(stem, tensors, like):
        save_file({name: tensor.contiguous() for name, tensor in file.tensors.items()}, file.path, file.metadata)


def fill_shards(module: nn.Module, source: nn.Module | None, device: torch.device) -> None:
    weights = stored_tensors(source) if source else {}
    for name, target in stored_tensors(module).items():
        whole = torch.empty(target.shape, dtype=target.dtype, device=device)
        dist.broadcast(whole.copy_(weights[name]) if source else whole, src=0)
        local(target).copy_(whole[own_rows(target)])
