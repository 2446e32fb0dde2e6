"""Carrying the actor's weights to an engine on another pool, by one broadcast from the actor's rank 0."""

import json
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hpo.config.layout import Layout
from hpo.config.schema import Config
from hpo.models.loading import own_device
from hpo.models.process_groups import listening_store
from hpo.single_controller.base import Worker
from hpo.single_controller.base.decorator import Dispatch, Execute, register
from hpo.workers.rollout.engine import engine_dtype
from hpo.workers.rollout.weights import Buckets


class _End(Worker):
    """The group has the sender as rank 0 and each of the engine's workers after it."""

    def __init__(self, config: Config, layout: Layout) -> None:
        self._device, self._dtype = own_device(layout.device), engine_dtype(config, layout)
        self._size = 1 + layout.engine_pool.workers
        self._timeout = timedelta(seconds=config.actor_rollout_ref.nccl_timeout)

    def _join(self, store: dist.Store, rank: int) -> None:
        # Built directly, because torch's `new_group` only takes ranks of one world.
        if self._device.type == "cuda":
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = self._timeout
            self._group: Any = dist.ProcessGroupNCCL(store, rank, self._size, options)
        else:
            self._group = dist.ProcessGroupGloo(store, rank, self._size, self._timeout)

    def _sent_as(self, shape: Sequence[int]) -> torch.dtype:
        """Vectors are small, and an engine keeps some in float32, such as a router's bias."""
        return self._dtype if len(shape) > 1 else torch.float32

    def _broadcast(self, tensor: Tensor) -> Tensor:
        self._group.broadcast([tensor], dist.BroadcastOptions()).wait()
        return tensor


class WeightSender(_End):
    @register(execute_mode=Execute.RANK_ZERO)
    def listen(self) -> tuple[str, int]:
        address = str(self.get_master_addr_port()[0])
        self._store = listening_store(address, 0, self._timeout)
        return address, self._store.port

    @register(execute_mode=Execute.RANK_ZERO, blocking=False)
    def connect(self) -> None:
        self._join(self._store, 0)

    @register(Dispatch.ONE_TO_ALL, blocking=False)
    def send(self, buckets: Buckets) -> None:
        for bucket in buckets:  # The other ranks only help to gather them.
            if self.rank == 0 and bucket:
                self._announce({name: weight.shape for name, weight in bucket.items()})
                for weight in bucket.values():
                    self._broadcast(weight.to(self._device, self._sent_as(weight.shape)).contiguous())
        if self.rank == 0:
            self._announce({})

    def _announce(self, shapes: dict[str, torch.Size]) -> None:
        text = torch.tensor(list(json.dumps(shapes).encode()), dtype=torch.uint8, device=self._device)
        self._broadcast(torch.tensor([len(text)], device=self._device))
        self._broadcast(text)


class WeightReceiver(_End):
    """Iterating over it gives the buckets of one `send`."""

    @register(Dispatch.ONE_TO_ALL)
    def connect(self, address: str, port: int) -> None:
        self._join(dist.TCPStore(address, port, timeout=self._timeout), 1 + self.rank)

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        while shapes := json.loads(bytes(self._receive([int(self._receive([1], torch.long))], torch.uint8).tolist())):
            yield {name: self._receive(shape, self._sent_as(shape)) for name, shape in shapes.items()}

    def _receive(self, shape: list[int], dtype: torch.dtype) -> Tensor:
        return self._broadcast(torch.empty(shape, dtype=dtype, device=self._device))
