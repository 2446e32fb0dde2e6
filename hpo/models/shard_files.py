"""Named tensors in safetensors files, written a shard a rank and read by any number of ranks.

`STEM.safetensors` holds whole tensors. Of `STEM-00001-of-0000N.safetensors` and its fellows, file i holds piece i of
each tensor's first dimension. The first also has the whole shapes in its metadata, and the tensors that are not cut.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.tensor import DTensor

from hpo import atomic
from hpo.errors import CheckpointError
from hpo.models.sharding import local, own_rows, shard_place


def _path(stem: Path, number: int, count: int) -> Path:
    return stem.with_name(f"{stem.name}{f'-{number + 1:05}-of-{count:05}' * (count > 1)}.safetensors")


def own_file(stem: Path, like: Tensor) -> Path | None:
    """`like` is a weight of the model, which tells how that is sharded. A further copy of a shard has no file."""
    number, count = shard_place(like)
    return None if isinstance(like, DTensor) and dist.get_rank() >= count else _path(stem, number, count)


def write_shards(stem: Path, tensors: Mapping[str, Tensor], like: Tensor) -> None:
    """Write this rank's file."""
    if (path := own_file(stem, like)) is None:
        return
    number, count = shard_place(like)
    own = {name: tensor for name, tensor in tensors.items() if number == 0 or isinstance(tensor, DTensor)}
    shapes = {"shapes": json.dumps({name: tensor.shape for name, tensor in tensors.items()})}
    try:
        parts = {name: local(tensor.detach()).contiguous() for name, tensor in own.items()}
        save_file(parts, path, shapes if number == 0 and count > 1 else None)
        atomic.sync(path)  # The controller can only flush what its own machine wrote.
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"Cannot write {path}: {error}") from error


class ShardReader:
    """Opens only the files that hold the rows which are asked for."""

    def __init__(self, stem: Path, files: ExitStack) -> None:
        self._stem, self._files, self._open = stem, files, dict[int, Any]()
        first = next(stem.parent.glob(f"{stem.name}-*-of-*.safetensors"), None)
        self._count = int(first.stem.rpartition("-")[2]) if first else 1
        for number in range(self._count):  # All ranks then fail alike, whichever file is missing.
            _path(stem, number, self._count).stat()
        file = self._file(0)
        self._first_shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
        stored = json.loads(file.metadata()["shapes"]) if self._count > 1 else self._first_shapes
        self.shapes: dict[str, tuple[int, ...]] = {name: tuple(shape) for name, shape in stored.items()}

    def _file(self, number: int) -> Any:
        if number not in self._open:
            self._open[number] = self._files.enter_context(safe_open(_path(self._stem, number, self._count), "pt"))
        return self._open[number]

    def read(self, name: str, rows: Any = ...) -> Tensor:
        """A copy of these rows, so that nothing stays mapped to a file that pruning will remove."""
        shape = self.shapes[name]
        if self._first_shapes[name] == shape:
            return self._file(0).get_tensor(name)[rows].clone()
        each, wanted = self._first_shapes[name][0], range(shape[0])[slice(None) if rows is ... else rows]
        pieces = [
            self._file(number).get_tensor(name)[max(wanted.start - number * each, 0) : wanted.stop - number * each]
            for number in range(wanted.start // each, -(-wanted.stop // each))
        ]
        found = torch.cat(pieces) if wanted else torch.empty(0, *shape[1:])
        if found.shape != (len(wanted), *shape[1:]):
            raise CheckpointError(f"The files of {self._stem} are not from one checkpoint: {name} does not add up.")
        return found

    @torch.no_grad()
    def read_into(self, name: str, target: Tensor) -> Tensor:
        local(target).copy_(self.read(name, own_rows(target)))
        return target


@contextmanager
def open_shards(stem: Path) -> Iterator[ShardReader]:
    try:
        with ExitStack() as files:
            yield ShardReader(stem, files)
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"Cannot read {stem.parent}: {error}") from error
