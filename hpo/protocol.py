"""`DataProto`, the batch that the controller, the workers and plug-ins exchange.

Columns of one shape are tensors in `batch`. Everything else is an array in `non_tensor_batch`, and that includes
ragged columns: object arrays with one 1-D array a row. Rows that share a prompt hold the same array, so it is
stored, pickled and saved once.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict

from hpo import serialization
from hpo.errors import DataError

_FILE_FORMAT = 1
_AUTO_PADDING = "_verl_auto_padding"  # In `meta_info`.


def object_column(values: Iterable[Any]) -> np.ndarray:
    """Return an object array with one value per row. `np.array` would fuse lists of equal length into a matrix."""
    return np.fromiter(values, dtype=object)


def pad_rows(rows: Iterable[Any], value: float = 0, left: bool = False) -> torch.Tensor:
    """Pad a ragged column into a matrix as wide as its longest row."""
    # torch warns of an array that is read-only, as a broadcast one is.
    tensors = [torch.as_tensor(np.require(row, None, "W") if isinstance(row, np.ndarray) else row) for row in rows]
    side = "left" if left else "right"
    return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=value, padding_side=side)


def unpad_rows(matrix: torch.Tensor, lengths: Iterable[int]) -> np.ndarray:
    """Turn a right-padded matrix back into a ragged column."""
    rows = matrix.detach().cpu().numpy()
    return object_column(row[:length].copy() for row, length in zip(rows, lengths, strict=True))


@dataclass
class DataProtoItem:
    """One row of a `DataProto`."""

    batch: TensorDict = None
    non_tensor_batch: dict[str, Any] = field(default_factory=dict)
    meta_info: dict[str, Any] = field(default_factory=dict)


@dataclass(eq=False)
class DataProto:
    """Columns with one entry a row, and `meta_info` for what describes the whole batch."""

    batch: TensorDict = None
    non_tensor_batch: dict[str, np.ndarray] = field(default_factory=dict)
    meta_info: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # Code written for verl passes None for a part that it does not have.
        self.non_tensor_batch = {} if self.non_tensor_batch is None else self.non_tensor_batch
        self.meta_info = {} if self.meta_info is None else self.meta_info
        self.check_consistency()

    def check_consistency(self) -> None:
        if self.batch is not None and len(self.batch.batch_size) != 1:
            raise ValueError(f"batch needs one batch dimension, not {tuple(self.batch.batch_size)}")
        for key, column in self.non_tensor_batch.items():
            if not isinstance(column, np.ndarray) or column.ndim == 0:
                raise ValueError(f"non_tensor_batch[{key!r}] must be an array, not {type(column).__name__}")
            if len(column) != len(self):
                raise ValueError(f"Column {key!r} has {len(column)} rows, and the batch has {len(self)}")

    def __len__(self) -> int:
        if self.batch is not None:
            return self.batch.batch_size[0]
        return len(next(iter(self.non_tensor_batch.values()), ()))

    def __getitem__(self, index: Any) -> Any:
        """Return a `DataProtoItem` for an integer, and a `DataProto` for a slice, a list of rows or a mask."""
        if isinstance(index, slice):
            return self.slice(index.start, index.stop, index.step)
        if np.ndim(index) > 0:
            return self.select_idxs(index)
        row = range(len(self))[index]
        tensors = None if self.batch is None else self.batch[row]
        others = {key: column[row] for key, column in self.non_tensor_batch.items()}
        return DataProtoItem(tensors, others, self.meta_info)

    @classmethod
    def from_dict(
        cls,
        tensors: Mapping[str, torch.Tensor] | None = None,
        non_tensors: Mapping[str, Any] | None = None,
        meta_info: Mapping[str, Any] | None = None,
        num_batch_dims: int = 1,
        auto_padding: bool = False,
    ) -> DataProto:
        """With `auto_padding`, `chunk` also takes a number that does not divide the rows."""
        if num_batch_dims != 1:
            raise ValueError(f"A batch has one batch dimension, so num_batch_dims cannot be {num_batch_dims}")
        sizes = {key: len(tensor) for key, tensor in (tensors or {}).items()}
        if len(set(sizes.values())) > 1:
            raise ValueError(f"The tensors differ in their number of rows: {sizes}")
        batch = TensorDict(dict(tensors), batch_size=[max(sizes.values())]) if tensors else None
        columns = {
            key: column if isinstance(column, np.ndarray) else object_column(column)
            for key, column in (non_tensors or {}).items()
        }
        return cls(batch, columns, dict(meta_info or {}) | ({_AUTO_PADDING: True} if auto_padding else {}))

    @classmethod
    def from_single_dict(
        cls, data: Mapping[str, Any], meta_info: Mapping[str, Any] | None = None, auto_padding: bool = False
    ) -> DataProto:
        for key, column in data.items():
            if not isinstance(column, torch.Tensor | np.ndarray):
                raise ValueError(f"Column {key!r} must be a tensor or an array, not {type(column).__name__}")
        tensors = {key: column for key, column in data.items() if isinstance(column, torch.Tensor)}
        return cls.from_dict(
            tensors, {key: data[key] for key in data if key not in tensors}, meta_info, 1, auto_padding
        )

    @classmethod
    def from_tensordict(
        cls, tensor_dict: TensorDict, meta_info: Mapping[str, Any] | None = None, num_batch_dims: int = 1
    ) -> DataProto:
        """Undo `to_tensordict`."""
        entries = dict(tensor_dict.items())
        tensors = {key: each for key, each in entries.items() if isinstance(each, torch.Tensor)}
        columns = {key: each.tolist() for key, each in entries.items() if isinstance(each, NonTensorStack)}
        shared = {key: each.data for key, each in entries.items() if key not in tensors | columns}
        return cls.from_dict(tensors, columns, {**(meta_info or {}), **shared}, num_batch_dims)

    def to_tensordict(self) -> TensorDict:
        """Return everything in one TensorDict, other columns as NonTensorStack and `meta_info` as NonTensorData."""
        entries: dict[str, Any] = self._tensors()
        columns = {key: NonTensorStack(*map(NonTensorData, each)) for key, each in self.non_tensor_batch.items()}
        shared = {key: NonTensorData(each, batch_size=[len(self)]) for key, each in self.meta_info.items()}
        if len(entries | columns | shared) < len(entries) + len(columns) + len(shared):
            raise ValueError("A TensorDict needs different names for the tensors, the other columns and meta_info")
        return TensorDict(entries | columns | shared, batch_size=[len(self)])

    @staticmethod
    def concat(data: Sequence[DataProto]) -> DataProto:
        """Concatenate the parts' rows. Their `meta_info` must agree, except for `metrics`, which become lists by name.

        A part's `metrics` are a dictionary, or a list of dictionaries.
        """
        if not data:
            return DataProto()
        first, meta_info = data[0], dict[str, Any]()
        for part in data:
            if part._column_names() != first._column_names():
                raise ValueError(f"The parts differ in their columns: {first._column_names()}, {part._column_names()}")
            shared = {key: value for key, value in part.meta_info.items() if key != "metrics"}
            _require_agreement(meta_info, shared)
            meta_info |= shared
            metrics = part.meta_info.get("metrics") or []
            for each in [metrics] if isinstance(metrics, Mapping) else metrics:
                for name, value in each.items():
                    meta_info.setdefault("metrics", {}).setdefault(name, []).append(value)
        batch = None if first.batch is None else torch.cat([part.batch for part in data])
        others = {key: np.concatenate([part.non_tensor_batch[key] for part in data]) for key in first.non_tensor_batch}
        return DataProto(batch, others, meta_info)

    def save_to_disk(self, filepath: str | Path) -> None:
        tensors = None if self.batch is None else self.batch.to_dict()
        serialization.save([_FILE_FORMAT, len(self), tensors, self.non_tensor_batch, self.meta_info], filepath)

    @staticmethod
    def load_from_disk(filepath: str | Path) -> DataProto:
        """Load a batch that `save_to_disk` wrote. Only tensors and plain values are unpickled, so no code can run."""
        try:
            version, *content = serialization.load(filepath)
        except OSError:
            raise
        except Exception:  # torch raises many kinds of error, with unsafe advice to lift the restriction.
            raise DataError(
                f"{filepath} is damaged, or was not written by hpo's save_to_disk. "
                "verl's batches are pickles, which can run code, so hpo does not load them."
            ) from None
        if version != _FILE_FORMAT:
            raise DataError(f"{filepath} has format {version}; this hpo reads format {_FILE_FORMAT}")
        rows, tensors, others, meta_info = content
        return DataProto(None if tensors is None else TensorDict(tensors, batch_size=[rows]), others, meta_info)

    def select(
        self,
        batch_keys: Iterable[str] | None = None,
        non_tensor_batch_keys: Iterable[str] | None = None,
        meta_info_keys: Iterable[str] | None = None,
        deepcopy: bool = False,
    ) -> DataProto:
        """Return the named columns, where None means all. As in verl, only a missing tensor is an error."""
        batch = self.batch
        if batch is not None:
            batch = batch.select(*(batch.keys() if batch_keys is None else batch_keys))
        elif batch_keys:
            raise KeyError(f"The batch has no tensors, so none called {list(batch_keys)}")
        others, meta_info = _pick(self.non_tensor_batch, non_tensor_batch_keys), _pick(self.meta_info, meta_info_keys)
        selected = DataProto(batch, others, meta_info)
        return copy.deepcopy(selected) if deepcopy else selected

    def select_idxs(self, idxs: Any) -> DataProto:
        index = np.asarray(idxs.cpu() if isinstance(idxs, torch.Tensor) else idxs)
        rows = np.arange(len(self))[index if index.size else index.astype(np.int64)]
        return self._rows(torch.from_numpy(rows), rows)

    def slice(self, start: int | None = None, end: int | None = None, step: int | None = None) -> DataProto:
        rows = np.s_[start:end:step]
        if step is not None and step < 0:  # Tensors have no negative strides.
            return self.select_idxs(np.arange(len(self))[rows])
        return self._rows(rows, rows)

    def repeat(self, repeat_times: int = 2, interleave: bool = True) -> DataProto:
        """Repeat the rows: a, b become a, a, b, b when interleaved, and otherwise a, b, a, b."""
        rows = np.arange(len(self))
        return self.select_idxs(np.repeat(rows, repeat_times) if interleave else np.tile(rows, repeat_times))

    def sample_level_repeat(self, repeat_times: Any) -> DataProto:
        """Repeat each row its own number of times."""
        times = repeat_times.cpu() if isinstance(repeat_times, torch.Tensor) else repeat_times
        return self.select_idxs(np.repeat(np.arange(len(self)), times))

    def is_padding_enabled(self) -> bool:
        return bool(self.meta_info.get(_AUTO_PADDING))

    def chunk(self, chunks: int) -> list[DataProto]:
        if chunks > 0 and self.is_padding_enabled():
            return [self.select_idxs(rows) for rows in np.array_split(np.arange(len(self)), chunks)]
        if chunks < 1 or len(self) % chunks:
            raise ValueError(f"{len(self)} rows do not divide into {chunks} equal chunks")
        size = len(self) // chunks
        return [self.slice(number * size, (number + 1) * size) for number in range(chunks)]

    def split(self, split_size: int) -> list[DataProto]:
        if split_size < 1:
            raise ValueError(f"split_size must be at least 1, not {split_size}")
        return [self.slice(start, start + split_size) for start in range(0, len(self), split_size)]

    def make_iterator(
        self,
        mini_batch_size: int,
        epochs: int,
        seed: int | None = None,
        dataloader_kwargs: Mapping[str, Any] | None = None,
    ) -> Iterator[DataProto]:
        """Iterate over mini-batches in row order, or shuffled by `seed` with `dataloader_kwargs={"shuffle": True}`."""
        if len(self) % mini_batch_size:
            raise ValueError(f"{len(self)} rows do not divide into mini-batches of {mini_batch_size}")
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        rows: Any = range(len(self))
        loader = torch.utils.data.DataLoader(rows, mini_batch_size, generator=generator, **(dataloader_kwargs or {}))
        return (self.select_idxs(index) for _ in range(epochs) for index in loader)

    def pop(
        self,
        batch_keys: Iterable[str] | None = None,
        non_tensor_batch_keys: Iterable[str] | None = None,
        meta_info_keys: Iterable[str] | None = None,
    ) -> DataProto:
        """Remove the named columns and return them. Here None means no columns."""
        stores = (self.batch, self.non_tensor_batch, self.meta_info)
        names = [list(keys or ()) for keys in (batch_keys, non_tensor_batch_keys, meta_info_keys)]
        for store, keys in zip(stores, names, strict=True):
            if missing := [key for key in keys if store is None or key not in store]:
                raise KeyError(f"Cannot pop {missing}: not in the batch")
        popped: list[Any] = [{key: store.pop(key) for key in keys} for store, keys in zip(stores, names, strict=True)]
        return DataProto.from_dict(*popped)

    def union(self, other: DataProto) -> DataProto:
        """Add the columns of `other`. Columns that both batches have must be equal."""
        if any(self._column_names()) and any(other._column_names()) and len(self) != len(other):
            raise ValueError(f"Cannot unite a batch of {len(self)} rows with one of {len(other)}")
        _require_agreement(self._tensors(), other._tensors())
        _require_agreement(self.non_tensor_batch, other.non_tensor_batch)
        _require_agreement(self.meta_info, other.meta_info)
        if other._tensors():
            self.batch = TensorDict(self._tensors() | other._tensors(), batch_size=[len(other)])
        self.non_tensor_batch.update(other.non_tensor_batch)
        self.meta_info.update(other.meta_info)
        return self

    def rename(self, old_keys: str | Sequence[str], new_keys: str | Sequence[str]) -> DataProto:
        old, new = ([keys] if isinstance(keys, str) else list(keys) for keys in (old_keys, new_keys))
        if len(old) != len(new):
            raise ValueError(f"{len(old)} old keys cannot take {len(new)} new names")
        tensors, names = self._tensors(), dict(zip(old, new, strict=True))
        if missing := [key for key in old if key not in tensors]:
            raise KeyError(f"Cannot rename {missing}: not among the tensors")
        renamed = {names.get(key, key): tensor for key, tensor in tensors.items()}
        if len(renamed) < len(tensors):
            raise ValueError(f"Renaming to {new} would overwrite a column")
        self.batch = TensorDict(renamed, batch_size=[len(self)])
        return self

    def to(self, device: torch.device | str) -> DataProto:
        if self.batch is not None:
            self.batch = self.batch.to(device)
        return self

    def reorder(self, indices: Any) -> None:
        reordered = self.select_idxs(indices)
        self.batch, self.non_tensor_batch = reordered.batch, reordered.non_tensor_batch

    def _rows(self, tensor_index: Any, array_index: Any) -> DataProto:
        batch = None if self.batch is None else self.batch[tensor_index]
        others = {key: column[array_index] for key, column in self.non_tensor_batch.items()}
        return DataProto(batch, others, dict(self.meta_info))

    def _tensors(self) -> dict[str, torch.Tensor]:
        return {} if self.batch is None else dict(self.batch.items())

    def _column_names(self) -> tuple[list[str], list[str]]:
        return sorted(self._tensors()), sorted(self.non_tensor_batch)


def pad_dataproto_to_divisor(data: DataProto, size_divisor: int) -> tuple[DataProto, int]:
    """Repeat the leading rows until `size_divisor` divides the row count. Return the batch and the number added."""
    pad_size = -len(data) % size_divisor
    return (data.select_idxs(np.arange(len(data) + pad_size) % len(data)) if pad_size else data), pad_size


def unpad_dataproto(data: DataProto, pad_size: int) -> DataProto:
    return data.slice(0, len(data) - pad_size) if pad_size else data


def _pick(mapping: Mapping[str, Any], keys: Iterable[str] | None) -> dict[str, Any]:
    return dict(mapping) if keys is None else {key: mapping[key] for key in keys if key in mapping}


def _require_agreement(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> None:
    for key in ours.keys() & theirs.keys():
        if not _equal(ours[key], theirs[key]):
            raise ValueError(f"{key!r} has different values in the two batches")


def _equal(a: Any, b: Any) -> bool:
    """Compare two values deeply, treating a NaN as equal to a NaN."""
    if a is b:
        return True
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        return a.keys() == b.keys() and all(_equal(a[key], b[key]) for key in a)
    arrays = (np.ndarray, torch.Tensor)
    if isinstance(a, arrays) or isinstance(b, arrays):
        if type(a) is not type(b) or a.shape != b.shape:
            return False
        if object in (a.dtype, b.dtype):
            return all(map(_equal, a.flat, b.flat))
        return bool(((a == b) | ((a != a) & (b != b))).all())
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_equal, a, b))
    return bool(a == b or (a != a and b != b))
