"""Loading a role's model so that each rank reads only the rows that it keeps.

The role is first built around a skeleton (a model on the meta device) and perhaps sharded. The weights are read last.
"""

import logging
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from hpo.config.worker_schema import ModelSource
from hpo.errors import ConfigError
from hpo.models.loading import Head, is_packed, load_model, load_skeleton, stored_tensors
from hpo.models.weight_fingerprint import fingerprint_of
from hpo.models.weight_reader import WeightReader
from hpo.parallel.sharding import copy_own_rows

logger = logging.getLogger(__name__)

ReadRows = Callable[[Any], Tensor]


class SlicedLoader:
    """A loader of one model for one rank. It never waits for another rank, so a slow download causes no timeout."""

    def __init__(self, rank: int, world_size: int) -> None:
        self._rank, self._world_size = rank, world_size
        self._sources: dict[Tensor, ReadRows] = {}
        self.origin: dict[str, int] = {}  # The fingerprint of the loaded weights. Only rank 0 computes it.

    def __call__(self, source: ModelSource, dtype: torch.dtype, head: Head = "tokens") -> Any:
        """Return the model, whose weights may still be on the meta device."""
        skeleton = load_skeleton(source, dtype, head)
        is_quantised = getattr(skeleton.config, "quantization_config", None) is not None
        if self._world_size == 1 and (is_quantised or not is_packed(skeleton)):
            # Such a model may load in a way of its own, and one worker holds all of it in any case.
            self.origin = fingerprint_of(model := load_model(source, dtype, head))
            return model
        if is_quantised:
            read = _dequantised(source, dtype, head, skeleton)
        else:
            read = (reader := WeightReader(source, skeleton)).read
            if reader.draft_weights and head == "tokens" and self._rank == 0:
                _warn_of_draft(str(source.path), min(reader.draft_weights))
        self._sources = {tensor: partial(read, name) for name, tensor in stored_tensors(skeleton).items()}
        if self._rank == 0:
            self.origin = fingerprint_of(skeleton, read)
        return skeleton

    def read_now(self, part: nn.Module) -> None:
        """Read the weights of a small part of the model now, for a role that needs their values while it is built."""
        for weight in part.parameters():
            if weight.is_meta:
                _replace(weight, self._sources.pop(weight)(...).to(weight.dtype, copy=True))

    def sources(self, module: nn.Module) -> dict[str, ReadRows]:
        """Return a reader for each tensor of the built role. A tensor that the role added keeps its initial values."""
        tensors = stored_tensors(module).items()
        return {name: self._sources.get(tensor) or tensor.detach().__getitem__ for name, tensor in tensors}


@cache
def _warn_of_draft(path: str, example: str) -> None:
    logger.warning(
        f"Warning: {path} has weights for multi-token prediction, such as {example}. They are not trained, and exports "
        "leave them out."
    )


def read_whole(source: ModelSource, dtype: torch.dtype, head: Head = "tokens") -> Any:
    """Load all of a model on the CPU, by the reader that the ranks use for their rows."""
    model = load_skeleton(source, dtype, head)
    reader = WeightReader(source, model)
    allocate(model, torch.device("cpu"))
    fill(model, {name: partial(reader.read, name) for name in stored_tensors(model)})
    return model


def allocate(module: nn.Module, device: torch.device) -> None:
    """Put an unsharded module on the device. Unlike `to_empty`, this keeps buffers' values and tied weights."""
    for weight in module.parameters():
        if weight.is_meta:
            _replace(weight, torch.empty(weight.shape, dtype=weight.dtype, device=device))
    module.to(device)


def fill(module: nn.Module, sources: dict[str, ReadRows]) -> None:
    for name, target in stored_tensors(module).items():
        copy_own_rows(target, sources[name])


def _replace(weight: Tensor, values: Tensor) -> None:
    torch.utils.swap_tensors(weight, nn.Parameter(values, weight.requires_grad))


def _dequantised(source: ModelSource, dtype: torch.dtype, head: Head, skeleton: Any) -> Callable[..., Tensor]:
    """Load the whole model and return a reader of it, for a kind of quantisation that only transformers unpacks."""
    weights = stored_tensors(load_model(source, dtype, head))
    if weights.keys() != stored_tensors(skeleton).keys():
        raise ConfigError(f"{source.path} is quantised, and such weights cannot be sharded. Use an unquantised model.")
    return lambda name, rows=...: weights[name].detach()[rows]
