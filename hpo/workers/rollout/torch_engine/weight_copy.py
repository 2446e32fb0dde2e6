"""The engine's own weights, for when it cannot decode from the actor's."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hpo.errors import EngineError
from hpo.models.loading import stored_tensors


class WeightCopy:
    """Takes a loaded model or a skeleton. Its weights can be released, until the next `load`."""

    def __init__(self, model: Any, device: torch.device) -> None:
        self._shapes = {name: tensor.shape for name, tensor in stored_tensors(model).items()}
        self.is_loaded = model.device.type != "meta"
        for weight in () if self.is_loaded else model.parameters():
            torch.utils.swap_tensors(weight, nn.Parameter(torch.empty(0, dtype=weight.dtype)))
        self.model = model.to(device).requires_grad_(False)

    def release(self) -> None:
        self.is_loaded = False
        for weight in self.model.parameters():
            weight.data = weight.new_empty(0)

    @torch.no_grad()
    def load(self, buckets: Iterable[Mapping[str, Tensor]]) -> None:
        self.is_loaded, missing = False, stored_tensors(self.model)
        for bucket in buckets:
            for name, weight in bucket.items():
                if name not in missing or self._shapes[name] != weight.shape:
                    raise EngineError(f"The engine's model has no place for the weight {name} {tuple(weight.shape)}.")
                own = missing.pop(name)
                if own.shape != weight.shape:
                    own.data = own.new_empty(weight.shape)
                own.copy_(weight)
        if missing:
            raise EngineError(f"The weight update left out {len(missing)} weights, such as {min(missing)}.")
        self.is_loaded = True
