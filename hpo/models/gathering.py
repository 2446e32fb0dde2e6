"""Gathering whole weights for an engine or an export. Shards are merged and cast, then gathered in flat buckets."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from hpo.models.lora import Adaptation, adaptations, base_weights
from hpo.parallel.sharding import local, own_rows, shard_place

_ALIGNMENT = 16  # Bytes, so that a piece of a flat bucket can be viewed as any type.
_all_gather_flat = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # torch 2.11 has only the old name.


def weight_buckets(
    model: Any, device: torch.device, dtype: torch.dtype, max_bytes: float
) -> Iterator[dict[str, Tensor]]:
    """Yield whole weights by their transformers names, at most `max_bytes` at a time unless one alone is larger.

    Any adapter is merged in, and matrices are in `dtype`. All ranks must iterate together.
    """
    weights, changes = base_weights(model), adaptations(model)
    types = {name: sent_type(weight, dtype) for name, weight in weights.items()}
    for names in fill_in_order({name: weights[name].numel() * types[name].itemsize for name in weights}, max_bytes):
        adapted = _gathered_changes({name: changes[name] for name in names if name in changes}, device)
        shards = {}
        for name in names:
            own = local(weights[name].detach()).to(device)
            is_adapted = name in adapted
            shards[name] = (
                adapted[name].merge(own, own_rows(weights[name]), types[name]) if is_adapted else own.to(types[name])
            )
        yield _gather(shards, weights)


def sent_type(weight: Tensor, dtype: torch.dtype) -> torch.dtype:
    """Return the dtype to send. Vectors keep theirs: they are small, and engines hold some (router bias) in float32."""
    return dtype if weight.ndim > 1 and weight.is_floating_point() else weight.dtype


def fill_in_order(sizes: Mapping[str, int], most: float) -> Iterator[list[str]]:
    """Group neighbouring names so that their sizes add up to at most `most`, unless one alone is larger."""
    names, total = list[str](), 0
    for name, size in sizes.items():
        if names and total + size > most:
            yield names
            names, total = [], 0
        names.append(name)
        total += size
    yield names


def gather_all(tensors: Mapping[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    """Return the whole tensors on `device`, by one collective. All ranks must call this."""
    return _gather({name: local(each.detach()).to(device) for name, each in tensors.items()}, tensors)


def _gathered_changes(changes: Mapping[str, Adaptation], device: torch.device) -> dict[str, Adaptation]:
    halves = {f"{name}/{half}": getattr(each, half) for name, each in changes.items() for half in ("down", "up")}
    whole = gather_all(halves, device)
    return {name: each._replace(down=whole[f"{name}/down"], up=whole[f"{name}/up"]) for name, each in changes.items()}


def _gather(shards: dict[str, Tensor], like: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """All-gather `shards`. Each holds this rank's rows, in any dtype, of the tensor with the same name in `like`."""
    cut = {name: tensor for name in shards if isinstance(tensor := like[name], DTensor)}
    if not cut:
        return shards
    first = next(iter(cut.values()))
    ranks, device = shard_place(first)[1], next(iter(shards.values())).device
    # Every rank pads its part to the size of the first rank's shard, which is the largest.
    sizes = [-(-len(each) // ranks) * each.shape[1:].numel() * shards[name].itemsize for name, each in cut.items()]
    spans, total = flat_spans(sizes)
    sent = torch.zeros(total, dtype=torch.uint8, device=device)
    for name, span in zip(cut, spans, strict=True):
        sent[span].view(shards[name].dtype)[: shards[name].numel()] = shards[name].flatten()
    received = sent.new_empty(ranks * total)
    _all_gather_flat(received, sent, group=first.device_mesh.get_group("shard"))
    for (name, whole), span in zip(cut.items(), spans, strict=True):
        values = received.view(ranks, total)[:, span].reshape(-1).view(shards[name].dtype)
        shards[name] = values[: whole.numel()].view(whole.shape)
    return shards


def flat_spans(sizes: Sequence[int]) -> tuple[list[slice], int]:
    """Return the slice of a flat bucket for each of these sizes in bytes, and the bucket's total size."""
    spans, end = [], 0
    for size in sizes:
        spans.append(slice(end, end + size))
        end += size + -size % _ALIGNMENT
    return spans, end
