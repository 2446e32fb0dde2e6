"""Mixed precision on one worker, with the same arithmetic as FSDP uses on several."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from hpo.families.adapter import FAMILIES, Family
from hpo.models.wrapping import wrap_forward


def keep_float32_modules(model: Any) -> None:
    """Switch autocast off in the modules that the model's adapter names. Call this before `cast_weights_in_forward`.

    A router that scores in bfloat16 rounds close experts to a tie, and then chooses others than the engine does.
    """
    names = (FAMILIES.find(model.config.get_text_config().model_type) or Family).float32_modules
    for part in model.modules():
        if type(part).__name__ in names:
            part.forward = partial(_without_autocast, part.forward)


def _without_autocast(forward: Callable[..., Any], states: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast(states.device.type, enabled=False):
        return forward(states, *args, **kwargs)


def cast_weights_in_forward(model: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
    """Have each part of the model compute from a copy of its weights in `dtype`, whenever autocast is on.

    Autocast alone would leave experts, norms and the residual stream in float32. That is slow, and a policy would then
    differ from a reference that holds the same weights in `dtype`.
    """
    for part in model.modules():
        if any(weight.dtype == torch.float32 for weight in part.parameters(recurse=False)):
            wrap_forward(part, _with_cast_weights, dtype, device.type)


def _with_cast_weights(
    part: Any, forward: Callable[..., Any], dtype: torch.dtype, device_type: str, /, *args: Any, **kwargs: Any
) -> Any:
    if not torch.is_autocast_enabled(device_type):  # An engine that shares the model decodes in the stored type.
        return forward(*args, **kwargs)
    stored = dict(part.named_parameters(recurse=False))
    part._parameters.update({name: weight.to(dtype) for name, weight in stored.items()})
    try:
        return forward(*args, **kwargs)
    finally:
        part._parameters.update(stored)
