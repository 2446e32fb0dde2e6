"""Taking over the recurrent modules of a transformers model.

transformers has no interface for these, as it has for attention, and its own code runs across the ends of rows. So each
kind of module gets a forward pass from this file, which uses the module's weights and the pass's `Recurrence`.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus
from transformers.activations import ACT2FN

from hpo.errors import ConfigError, HpoError
from hpo.families.adapter import FAMILIES
from hpo.recurrent.interface import Recurrence

Mixer = Callable[[Any, Tensor, Recurrence], Tensor]

# Some layers pass no keyword arguments on to their recurrent module, so the layer leaves the recurrence here. It does
# so within its own forward pass, which gradient checkpointing repeats.
_RECURRENCE: ContextVar[Recurrence | None] = ContextVar("hpo_recurrence", default=None)


def take_over_recurrent_modules(model: Any) -> None:
    """Make the modules that the model's adapter lists, in this model alone, use the pass's `hpo_recurrence`."""
    adapter = FAMILIES.find(model.config.model_type)
    if adapter is None or not adapter.recurrent_modules:
        return
    found = 0
    for layer in model.modules():
        modules = [module for module in layer.children() if type(module).__name__ in adapter.recurrent_modules]
        for module in modules:
            module.forward = partial(_mix, module, _mixer_for(module))
        if modules:
            layer.forward = partial(_with_recurrence, layer.forward)
            found += 1
    # A module that transformers has renamed would keep its own forward pass, and silently mix the rows.
    family = adapter(model.config.to_dict())
    if found < (expected := sum(family.heads(layer) is None for layer in range(model.config.num_hidden_layers))):
        raise ConfigError(
            f"This {model.config.model_type} model has {expected} recurrent layers, and {found} of them hold a "
            f"{' or '.join(adapter.recurrent_modules)}. Its adapter does not suit this version of transformers."
        )


def _with_recurrence(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    token = _RECURRENCE.set(kwargs.get("hpo_recurrence"))
    try:
        return forward(*args, **kwargs)
    finally:
        _RECURRENCE.reset(token)


def _mix(module: Any, mixer: Mixer, /, hidden_states: Tensor, **others: Any) -> Tensor:
    """The layer calls this with [1, tokens, hidden size]."""
    name = type(module).__name__
    if (recurrence := _RECURRENCE.get()) is None:
        raise HpoError(f"{name} was given no hpo_recurrence, so it cannot tell where one row ends and the next begins.")
    for argument in ("attention_mask", "cache_params", "past_key_values", "seq_idx"):
        if others.get(argument) is not None:
            raise HpoError(f"{name} was given {argument}, which hpo's packed recurrence would leave out.")
    return mixer(module, hidden_states.squeeze(0), recurrence)[None]


def _mixer_for(module: nn.Module) -> Mixer:
    """Recognise the kind of a module by its parts. One with any further part computes something else."""
    parts = {name for name, _ in (*module.named_children(), *module.named_parameters(recurse=False))}
    delta_net = {"conv1d", "A_log", "dt_bias", "norm", "out_proj"}
    if parts == delta_net | {"in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"}:
        return _delta_net_with_separate_projections
    if parts == delta_net | {"in_proj_qkvz", "in_proj_ba"}:
        return _delta_net_with_fused_projections
    if parts == {"in_proj", "conv", "out_proj"}:
        return _gated_convolution
    raise ConfigError(
        f"An adapter lists {type(module).__name__} in its recurrent_modules, and hpo knows no such module with the "
        f"parts {', '.join(sorted(parts))}. It can pack gated delta nets and gated short convolutions."
    )


def _gated_convolution(module: Any, hidden: Tensor, recurrence: Recurrence) -> Tensor:
    input_gate, output_gate, inputs = module.in_proj(hidden).chunk(3, dim=-1)
    return module.out_proj(output_gate * _convolve(module.conv, input_gate * inputs, recurrence, module.layer_idx))


def _delta_net_with_separate_projections(module: Any, hidden: Tensor, recurrence: Recurrence) -> Tensor:
    projections = module.in_proj_qkv, module.in_proj_z, module.in_proj_b, module.in_proj_a
    return _delta_net(module, recurrence, *(projection(hidden) for projection in projections))


def _delta_net_with_fused_projections(module: Any, hidden: Tensor, recurrence: Recurrence) -> Tensor:
    # The fused outputs are grouped by key head, which the module's own method undoes.
    parts = module.fix_query_key_value_ordering(module.in_proj_qkvz(hidden)[None], module.in_proj_ba(hidden)[None])
    query, key, value, gate, strength, step = (part[0].flatten(1) for part in parts)
    return _delta_net(module, recurrence, torch.cat([query, key, value], dim=1), gate, strength, step)


def _delta_net(
    module: Any, recurrence: Recurrence, qkv: Tensor, gate: Tensor, strength: Tensor, step: Tensor
) -> Tensor:
    """Finish a gated delta net. `strength` and `step` are [tokens, value heads], and decide beta and the decay."""
    qkv = ACT2FN[module.activation](_convolve(module.conv1d, qkv, recurrence, module.layer_idx))
    query, key, value = qkv.split([module.key_dim, module.key_dim, module.value_dim], dim=1)
    query, key = (part.unflatten(1, (-1, module.head_k_dim)) for part in (query, key))
    value = value.unflatten(1, (-1, module.head_v_dim))
    log_decay = -module.A_log.float().exp() * softplus(step.float() + module.dt_bias)
    with torch.autocast(qkv.device.type, enabled=False):
        output = recurrence.delta_rule(query, key, value, log_decay, strength.sigmoid(), module.layer_idx)
    output = module.norm(output.reshape(-1, module.head_v_dim), gate.reshape(-1, module.head_v_dim))
    return module.out_proj(output.reshape(len(qkv), -1))


def _convolve(convolution: nn.Conv1d, inputs: Tensor, recurrence: Recurrence, layer: int) -> Tensor:
    # Mixed precision casts a module's weights when that module is called, and this one is not.
    weight = convolution.weight[:, 0].to(inputs.dtype)
    bias = None if convolution.bias is None else convolution.bias.to(inputs.dtype)
    with torch.autocast(inputs.device.type, enabled=False):
        return recurrence.convolve(inputs, weight, bias, layer)
