"""The functions beside `DataProto` that hpo itself has no use for."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from hpo.protocol import DataProto

Serialized = tuple[str, tuple[int, ...], Any]  # A tensor's type, shape and bytes.


def union_tensor_dict(tensor_dict1: TensorDict, tensor_dict2: TensorDict) -> TensorDict:
    """Add the second's entries to the first. Those that both have must be equal."""
    return tensor_dict1.update(DataProto(tensor_dict1).union(DataProto(tensor_dict2)).batch)


def union_numpy_dict(tensor_dict1: dict[str, np.ndarray], tensor_dict2: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Add the second's entries to the first. Those that both have must be equal."""
    return DataProto(meta_info=tensor_dict1).union(DataProto(meta_info=tensor_dict2)).meta_info


def fold_batch_dim(data: DataProto, new_batch_size: int) -> DataProto:
    """Turn each column of shape [rows, ...] into [new_batch_size, rows / new_batch_size, ...]."""
    return _reshaped(data, lambda shape: (new_batch_size, -1, *shape[1:]))


def unfold_batch_dim(data: DataProto, batch_dims: int = 2) -> DataProto:
    return _reshaped(data, lambda shape: (-1, *shape[batch_dims:]))


def _reshaped(data: DataProto, new_shape: Callable[[tuple[int, ...]], tuple[int, ...]]) -> DataProto:
    parts: tuple[Any, Any] = ({} if data.batch is None else data.batch, data.non_tensor_batch)
    tensors, others = ({key: each.reshape(new_shape(each.shape)) for key, each in part.items()} for part in parts)
    return DataProto.from_dict(tensors, others, data.meta_info)


def serialize_single_tensor(obj: torch.Tensor) -> Serialized:
    return (
        str(obj.dtype).removeprefix("torch."),
        tuple(obj.shape),
        obj.reshape(-1).contiguous().view(torch.uint8).numpy(),
    )


def deserialize_single_tensor(arr: Serialized) -> torch.Tensor:
    dtype, shape, content = arr
    return torch.tensor(np.frombuffer(content, np.uint8)).view(getattr(torch, dtype)).reshape(shape)


def serialize_tensordict(batch: TensorDict) -> tuple[tuple[int, ...], str | None, dict[str, Serialized]]:
    entries = {key: serialize_single_tensor(each) for key, each in batch.items()}
    return tuple(batch.batch_size), batch.device and str(batch.device), entries


def deserialize_tensordict(arr: tuple[tuple[int, ...], str | None, dict[str, Serialized]]) -> TensorDict:
    batch_size, device, entries = arr
    return TensorDict({key: deserialize_single_tensor(each) for key, each in entries.items()}, batch_size, device)
