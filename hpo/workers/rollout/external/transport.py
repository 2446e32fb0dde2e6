"""Handing a bucket of weights to an engine on the same machine, without a copy on disk."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import save
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor
from transformers.core_model_loading import revert_weight_conversion

from hpo.models.loading import stored_tensors
from hpo.models.process_groups import object_subgroup
from hpo.workers.rollout.engine import EngineSetup

DEVICE_ARGUMENT = 6  # Of `rebuild_cuda_tensor`: the GPU's index, which is another in the engine's process.


@dataclass(frozen=True)
class SharedFile:
    """A safetensors file in memory, which all of the engine's ranks map."""

    path: str


@dataclass(frozen=True)
class CudaHandles:
    """For each of the engine's ranks, handles to a copy of the bucket on that rank's GPU."""

    names: list[str]
    dtypes: list[str]
    shapes: list[list[int]]
    by_gpu: dict[str, list[tuple[Any, ...]]]  # By UUID, in rank order: the arguments of `rebuild_cuda_tensor`.


Shipment = SharedFile | CudaHandles


class Transport:
    """One in each worker of a replica, since each has the GPU of one of the engine's ranks. They go in step."""

    def __init__(self, setup: EngineSetup, skeleton: Any, device: torch.device) -> None:
        self._skeleton, self._device = skeleton, device
        self._dtypes = {name: tensor.dtype for name, tensor in stored_tensors(skeleton).items()}  # Some stay float32.
        size = setup.layout.workers_per_replica
        self._group = object_subgroup(size) if size > 1 and device.type == "cuda" else None
        own = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None
        self.gpus: list[str] = [] if own is None else self._from_all(own)

    def _from_all(self, own: Any) -> list[Any]:
        if self._group is None:
            return [own]
        gathered: list[Any] = [None] * self._group.size()
        dist.all_gather_object(gathered, own, self._group)
        return gathered

    def as_stored(self, bucket: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """In the engine's type, and as a checkpoint has them: transformers fuses the experts that it loads."""
        cast = {name: weight.detach().to(self._device, self._dtypes[name]) for name, weight in bucket.items()}
        return {name: weight.contiguous() for name, weight in revert_weight_conversion(self._skeleton, cast).items()}

    @contextmanager
    def shipping(self, bucket: Mapping[str, Tensor]) -> Iterator[Shipment]:
        """The bucket stays valid until the block has ended in all workers of the replica."""
        if self._device.type == "cpu":
            with os.fdopen(os.memfd_create("hpo-weights"), "wb") as file:  # Not /dev/shm, which Docker keeps small.
                file.write(save({name: weight.clone() for name, weight in bucket.items()}))
                file.flush()
                yield SharedFile(f"/proc/{os.getpid()}/fd/{file.fileno()}")
            return
        torch.cuda.synchronize(self._device)
        handles = self._from_all([reduce_tensor(weight)[1] for weight in bucket.values()])
        dtypes = [str(weight.dtype).removeprefix("torch.") for weight in bucket.values()]
        shapes = [list(weight.shape) for weight in bucket.values()]
        yield CudaHandles(list(bucket), dtypes, shapes, dict(zip(self.gpus, handles, strict=True)))
        self._from_all(None)

    def follow(self, buckets: Iterable[Mapping[str, Tensor]]) -> None:
        """The part of a worker that does not own the engine. On CPU it only helps to gather the shards."""
        for bucket in buckets:
            if self.gpus and bucket:
                with self.shipping(self.as_stored(bucket)):
                    pass

    def release_memory(self) -> None:
        """The engine is another process, and cannot use what torch keeps cached in this one."""
        if self.gpus:
            torch.cuda.ipc_collect()
            torch.cuda.empty_cache()
