"""Changing the forward pass of one module, and not of its class."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def wrap_forward(module: nn.Module, wrapper: Callable[..., Any], *settings: Any) -> None:
    """Have the module's calls go to `wrapper(module, its forward pass so far, *settings, *the call's arguments)`."""
    inner = module.forward

    # torch.compile tells partials apart by identity, and so would compile each layer anew. Closures it looks into.
    def forward(*args: Any, **kwargs: Any) -> Any:
        return wrapper(module, inner, *settings, *args, **kwargs)

    module.forward = forward


def wrap_for_inference(module: nn.Module, faster: Callable[[Tensor], Tensor]) -> None:
    """Have the module use `faster` in inference mode, which is the engine's. A trainer that shares it is unchanged."""
    inner = module.forward

    def forward(inputs: Tensor) -> Tensor:
        is_inference = not torch.compiler.is_compiling() and torch.is_inference_mode_enabled()
        return faster(inputs) if is_inference else inner(inputs)

    module.forward = forward
