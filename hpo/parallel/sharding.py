"""FSDP2: spreading a model's weights over the ranks, and working with tensors that may be shards."""

from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor
from transformers.modeling_layers import GradientCheckpointingLayer

from hpo.attention.interface import language_model
from hpo.config.worker_schema import DTYPES, FSDPConfig
from hpo.parallel.process_groups import subgroup
from hpo.runtime.tensor_files import row_blocks


def layers_of(model: Any) -> list[nn.Module]:
    """Return the model's repeated blocks, which are the units of recomputation and of sharding."""
    names = model._no_split_modules or ()
    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    layers = (layer for stack in stacks for layer in stack)
    return [layer for layer in layers if isinstance(layer, GradientCheckpointingLayer) or type(layer).__name__ in names]


def shard(module: Any, config: FSDPConfig, mesh: DeviceMesh, device: torch.device, runs_tower: bool = False) -> None:
    """Shard a model whose weights are on the meta device, and allocate memory for the shards.

    A vision tower that runs is gathered whole, with the embeddings. So each rank may run it any number of times.
    """
    on_host = config.offload_policy and device.type != "cpu"
    offload = CPUOffloadPolicy() if on_host else OffloadPolicy()
    reduced = getattr(torch, DTYPES[config.reduce_dtype])
    # Casting a layer's inputs would round RoPE's tables.
    precision = MixedPrecisionPolicy(module.compute_dtype, reduce_dtype=reduced, cast_forward_inputs=False)
    settings: dict[str, Any] = {"mesh": mesh, "offload_policy": offload}
    # A frozen model must reshard after the forward pass, since it has no backward pass to release gathered layers.
    reshard = config.reshard_after_forward or not any(weight.requires_grad for weight in module.parameters())
    layers: list[Any] = layers_of(language_model(module.model) if runs_tower else module.model)
    for layer in layers:
        fully_shard(layer, mp_policy=precision, reshard_after_forward=reshard, **settings)
    for head in module.float32_heads():
        fully_shard(head, **settings)
    # The embeddings and the head stay together in the root, so that a tied weight stays tied.
    fully_shard(module, mp_policy=precision, reshard_after_forward=False, **settings)
    if config.forward_prefetch:
        for layer, following in pairwise(layers):
            layer.set_modules_to_forward_prefetch([following])

    buffers = [
        (owner, name, buffer) for owner in module.modules() for name, buffer in owner.named_buffers(recurse=False)
    ]
    module.to_empty(device="cpu" if on_host else device)
    for owner, name, buffer in buffers:
        setattr(owner, name, buffer.to(device))


def device_mesh(fsdp_size: int, device: torch.device) -> DeviceMesh:
    """Return FSDP's mesh. Neighbouring ranks shard one replica, so that gathering a layer can stay within a node."""
    ranks = dist.get_world_size()
    if not 0 < fsdp_size < ranks:
        return DeviceMesh.from_group(subgroup(ranks), device.type, mesh_dim_names=("shard",))
    groups = [subgroup(ranks // fsdp_size, stride=fsdp_size), subgroup(fsdp_size)]
    grid = torch.arange(ranks, dtype=torch.int).view(-1, fsdp_size)
    return DeviceMesh.from_group(groups, device.type, grid, mesh_dim_names=("replicate", "shard"))


def reshard(module: nn.Module) -> None:
    """Release the weights that a forward pass has gathered, when no backward pass follows to do so."""
    for part in module.modules():
        if isinstance(part, FSDPModule):
            part.reshard()


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def gather(tensor: Tensor, device: torch.device) -> Tensor:
    """Return the whole tensor on `device`. If it is sharded, all ranks must call this."""
    tensor = tensor.detach().to(device)
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def shard_place(tensor: Tensor) -> tuple[int, int]:
    """Return the index of this rank's shard, and the number of shards."""
    if not isinstance(tensor, DTensor):
        return 0, 1
    return tensor.device_mesh.get_local_rank("shard"), tensor.device_mesh.shape[-1]


def own_rows(tensor: Tensor) -> Any:
    """Return the slice of the whole tensor that this rank holds. FSDP splits dimension 0 as `torch.chunk` does."""
    if not isinstance(tensor, DTensor):
        return ...
    number, count = shard_place(tensor)
    rows = -(-len(tensor) // count)
    return slice(min(number * rows, len(tensor)), min((number + 1) * rows, len(tensor)))


@torch.no_grad()
def copy_own_rows(target: Tensor, read: Callable[[Any], Tensor]) -> None:
    """Fill this rank's shard of `target`, one block at a time. `read` returns given rows of the whole tensor."""
    own = local(target)
    for in_whole, in_own in row_blocks(target.shape, own_rows(target)):
        own[in_own].copy_(read(in_whole))


def first_place(tensor: Tensor) -> int:
    """Return the offset of this rank's shard in the flattened whole tensor."""
    return own_rows(tensor).start * tensor.shape[1:].numel() if isinstance(tensor, DTensor) else 0


@torch.no_grad()
def total_norm(gradients: Iterable[Tensor], device: torch.device) -> float:
    """Return the norm of all the gradients together.

    Row norms are combined in float64, because one float32 sum over a large weight would vary with the sharding.
    """
    gradients = list(gradients)
    rows = [torch.linalg.vector_norm(local(each), dim=-1, dtype=torch.float32).flatten() for each in gradients]
    squares = torch.cat(rows).to(device, torch.float64).square().sum()
    if isinstance(gradients[0], DTensor):
        dist.all_reduce(squares, group=gradients[0].device_mesh.get_group("shard"))
    return squares.sqrt().item()
