"""The one function through which hpo takes over a transformers model's attention.

A forward pass names how its tokens attend by passing `hpo_attention=`, which the model hands down to every layer.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface

from hpo.attention.arguments import check_sdpa_arguments, refuse_dropped, refuse_undeclared
from hpo.attention.blocks import BlockAttention
from hpo.attention.packing import Segment
from hpo.attention.varlen import VarlenAttention

IMPLEMENTATION = "hpo"


class Attention(Protocol):
    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, layer: int
    ) -> Tensor:
        """Attend within one layer. Every tensor is [tokens, heads, head size]; `key` and `value` may have fewer heads.

        With a `window`, a token sees only that many positions, its own included.
        """


def packed_attention(segments: Sequence[Segment], device: torch.device) -> Attention:
    """Return causal attention in which a response sees its prompt and itself, and no other pair is computed."""
    return BlockAttention(segments) if device.type == "cpu" else VarlenAttention(segments, device)


def take_over(model: Any) -> None:
    """Prepare a model that hpo has just built, so that its layers mix tokens only as a forward pass tells them to."""
    check_sdpa_arguments(model)


def hidden_states(
    model: Any, input_ids: Tensor, position_ids: Tensor, attention: Attention, recurrence: Any = None
) -> Tensor:
    """Run a model's layers, without its head, on [tokens]. Returns [tokens, hidden size]."""
    mixers = {"hpo_attention": attention, "hpo_recurrence": recurrence}
    output = model.base_model(input_ids=input_ids[None], position_ids=position_ids[None], use_cache=False, **mixers)
    return output.last_hidden_state[0]


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    hpo_attention: Attention,
    hpo_recurrence: Any = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    dropout: float = 0.0,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """transformers calls this in each layer, with tensors of [1, heads, tokens, head size]."""
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    dropped = {"attention_mask": attention_mask, "dropout": dropout or None, "is_causal=False": not is_causal or None}
    refuse_dropped(module, dropped | others, "hpo's packed kernel")
    refuse_undeclared(module, {"sliding_window": sliding_window})
    # Under autocast RoPE leaves queries and keys in float32, and the kernels want one type.
    query, key, value = (part[0].transpose(0, 1).to(value.dtype) for part in (query, key, value))
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    with torch.autocast(query.device.type, enabled=False):
        return hpo_attention(query, key, value, scale, sliding_window, module.layer_idx)[None], None


# No mask function is registered under this name, so transformers builds no mask.
AttentionInterface.register(IMPLEMENTATION, _attend)
