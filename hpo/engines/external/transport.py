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

from hpo.checkpoint.exporting import published_weights
from hpo.engines.engine import EngineSetup
from hpo.engines.external.cuda_ipc import shareable
from hpo.engines.external.gpu_share import Gpu
from hpo.engines.external.loader_quirks import with_experts_apart, with_pairs_together
from hpo.engines.external.text_only import is_for_text, unused_towers
from hpo.models.loading import stored_tensors
from hpo.parallel.process_groups import object_subgroup

DEVICE_ARGUMENT = 6  # The position of the GPU index in `rebuild_cuda_tensor`. The engine numbers GPUs differently.


@dataclass(frozen=True)
class SharedFile:
    """A safetensors file in memory, which all of the engine's ranks map."""

    path: str


@dataclass(frozen=True)
class CudaHandles:
    """CUDA IPC handles for each of the engine's ranks, to a copy of the bucket on that rank's GPU."""

    names: list[str]
    dtypes: list[str]
    shapes: list[list[int]]
    by_gpu: dict[str, list[tuple[Any, ...]]]  # By GPU UUID, in rank order: `rebuild_cuda_tensor`'s arguments.


Shipment = SharedFile | CudaHandles


class Transport:
    """A sender of weights to the engine rank on this worker's GPU. All workers of a replica call theirs in lockstep."""

    def __init__(self, setup: EngineSetup, skeleton: Any, device: torch.device) -> None:
        self._skeleton, self._device, self._engine = skeleton, device, setup.layout.engine
        self._dtypes = {name: tensor.dtype for name, tensor in stored_tensors(skeleton).items()}  # Some stay float32.
        size = setup.layout.workers_per_replica
        self._group = object_subgroup(size) if size > 1 and device.type == "cuda" else None
        self._towers = unused_towers(skeleton, setup.shows_images)
        self.gpus: list[Gpu] = []
        if device.type == "cuda":
            self.release_memory()
            uuid = str(torch.cuda.get_device_properties(device).uuid)
            self.gpus = self._from_all(Gpu(uuid, *torch.cuda.mem_get_info(device)))

    def _from_all(self, own: Any) -> list[Any]:
        if self._group is None:
            return [own]
        gathered: list[Any] = [None] * self._group.size()
        dist.all_gather_object(gathered, own, self._group)
        return gathered

    def to_ship(self, buckets: Iterable[Mapping[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
        """Yield the buckets as the engine's loader needs them. Each worker of a replica gets the same ones."""
        for bucket in with_pairs_together(buckets, self._dtypes):
            if stored := self.as_stored(bucket):
                yield with_experts_apart(stored, self._dtypes) if self._engine == "vllm" else stored

    def as_stored(self, bucket: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the bucket in the engine's dtype and the checkpoint's layout, undoing transformers' expert fusion."""
        text = {name: weight for name, weight in bucket.items() if is_for_text(name, self._towers)}
        cast = {name: weight.detach().to(self._device, self._dtypes[name]) for name, weight in text.items()}
        return {name: weight.contiguous() for name, weight in published_weights(self._skeleton, cast).items()}

    @contextmanager
    def shipping(self, bucket: Mapping[str, Tensor]) -> Iterator[Shipment]:
        """Yield the bucket in a form that the engine can map. It is valid until all workers have left the block."""
        if self._device.type == "cpu":
            with os.fdopen(os.memfd_create("hpo-weights"), "wb") as file:  # Avoid /dev/shm: Docker keeps it small.
                file.write(save({name: weight.clone() for name, weight in bucket.items()}))
                file.flush()
                yield SharedFile(f"/proc/{os.getpid()}/fd/{file.fileno()}")
            return
        bucket = shareable(bucket)
        torch.cuda.synchronize(self._device)
        handles = self._from_all([reduce_tensor(weight)[1] for weight in bucket.values()])
        dtypes = [str(weight.dtype).removeprefix("torch.") for weight in bucket.values()]
        shapes = [list(weight.shape) for weight in bucket.values()]
        by_gpu = {gpu.uuid: each for gpu, each in zip(self.gpus, handles, strict=True)}
        yield CudaHandles(list(bucket), dtypes, shapes, by_gpu)
        self._from_all(None)

    def follow(self, buckets: Iterable[Mapping[str, Tensor]]) -> None:
        """Do a weight update's work on a worker that does not own the engine. On CPU, it only helps gather shards."""
        for stored in self.to_ship(buckets) if self.gpus else buckets:
            if self.gpus:
                with self.shipping(stored):
                    pass

    def release_memory(self) -> None:
        """Free torch's cached GPU memory, which the engine cannot use because it is another process."""
        if self._device.type == "cuda":
            torch.cuda.ipc_collect()
            torch.cuda.empty_cache()
