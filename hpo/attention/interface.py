"""The one function through which hpo takes over a transformers model's attention.

A forward pass names how its tokens attend by passing `hpo_attention=`, which the model hands down to every layer.
The recurrent layers of a hybrid model get `hpo_recurrence=` in the same way.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface

from hpo.attention.arguments import check_sdpa_arguments, refuse_dropped, refuse_undeclared
from hpo.attention.kernel_choice import kernel_for
from hpo.attention.merging import TreeAttention
from hpo.attention.packing import Segment
from hpo.families.vision import VISIONS
from hpo.recurrent.interface import Recurrence
from hpo.recurrent.layers import take_over_recurrent_modules

IMPLEMENTATION = "hpo"


class Attention(Protocol):
    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
        layer: int,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Attend within one layer. Every tensor is [tokens, heads, head size]; `key` and `value` may have fewer heads.

        With a `window`, a token sees only that many positions, its own included. With a `softcap` c, a score s
        becomes c * tanh(s / c). `sinks` has a score for each head, which takes part in the softmax and has no value.
        """


def packed_attention(segments: Sequence[Segment], device: torch.device, both_ways: Sequence[range] = ()) -> Attention:
    """Return causal attention in which a token sees its path from the root, and no other pair is computed.

    A token in one of the runs of `both_ways` also sees the rest of that run.
    """
    return TreeAttention(segments, kernel_for, both_ways)


def language_model(model: Any) -> Any:
    """Return the module that runs the layers: the base model, or the language model beside its vision tower."""
    vision = VISIONS.parts.get(model.config.model_type)
    return getattr(model.base_model, vision.language_model, model.base_model) if vision else model.base_model


def take_over(model: Any) -> None:
    """Prepare a model that hpo has just built, so that its layers mix tokens only as a forward pass tells them to."""
    check_sdpa_arguments(model)
    if model.config.get_text_config()._attn_implementation == IMPLEMENTATION:
        take_over_recurrent_modules(language_model(model))


def hidden_states(
    model: Any,
    input_ids: Tensor,
    position_ids: Tensor,
    attention: Attention,
    recurrence: Recurrence | None = None,
    embedded: Mapping[str, Any] | None = None,
) -> Tensor:
    """Run a model's layers, without its head, on [tokens]. Returns [tokens, hidden size].

    If the tokens show images, `embedded` has the arguments that the language model gets in place of their ids.
    """
    mixers = {"hpo_attention": attention, "hpo_recurrence": recurrence}
    inputs = embedded or {"input_ids": input_ids[None]}
    output = language_model(model)(**inputs, position_ids=position_ids.unsqueeze(-2), use_cache=False, **mixers)
    return output.last_hidden_state[0]


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    hpo_attention: Attention,
    hpo_recurrence: Recurrence | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """transformers calls this in each layer, with tensors of [1, heads, tokens, head size]."""
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    dropped = {"attention_mask": attention_mask, "dropout": dropout or None, "is_causal=False": not is_causal or None}
    refuse_dropped(module, dropped | others, "hpo's packed kernel")
    refuse_undeclared(module, {"sliding_window": sliding_window, "softcap": softcap, "s_aux": s_aux})
    # Under autocast RoPE leaves queries and keys in float32, and the kernels want one type.
    query, key, value = (part[0].transpose(0, 1).to(value.dtype) for part in (query, key, value))
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    # These are passed only if set, so that an `Attention` that lacks them serves the models that have neither.
    options: dict[str, Any] = {
        name: each for name, each in (("softcap", softcap), ("sinks", s_aux)) if each is not None
    }
    with torch.autocast(query.device.type, enabled=False):
        return hpo_attention(query, key, value, scale, sliding_window, module.layer_idx, **options)[None], None


# No mask function is registered under this name, so transformers builds no mask.
AttentionInterface.register(IMPLEMENTATION, _attend)
