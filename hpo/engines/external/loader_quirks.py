"""Where an engine's loader would lose a weight or refuse a config, if it got them as transformers saves them."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor

# SGLang fuses these two projections of latent attention, and drops one that arrives in a call without the other.
_FUSED_PAIR = (".q_a_proj.", ".kv_a_proj_with_mqa.")


def with_pairs_together(buckets: Iterable[Mapping[str, Tensor]], names: Collection[str]) -> Iterator[dict[str, Tensor]]:
    """Yield the buckets, but hold back a weight that is one of a fused pair until the other has come too."""
    first, second = _FUSED_PAIR
    partners = {name: name.replace(first, second) for name in names if first in name}
    partners = {name: other for name, other in partners.items() if other in names}
    partners |= {other: name for name, other in partners.items()}
    waiting: dict[str, Tensor] = {}
    for bucket in buckets:
        ready = waiting | dict(bucket)
        alone = [name for name in ready if name in partners and partners[name] not in ready]
        waiting = {name: ready.pop(name).clone() for name in alone}  # A view would keep its whole bucket alive.
        yield ready


def with_experts_apart(bucket: Mapping[str, Tensor], names: Collection[str]) -> dict[str, Tensor]:
    """Name each expert of a stack by its number, if the model's experts have biases.

    In an update, vLLM's weights are placeholders until their own loaders fill them. Its code for these models copies a
    whole stack to the placeholder, where it is lost, and uses the loaders only for single experts.
    """
    apart: dict[str, Tensor] = {}
    for name, weight in bucket.items():
        stack = re.fullmatch(r"(.*\.experts)\.(\w+)", name)
        if stack and f"{stack[1]}.gate_up_proj_bias" in names:
            apart |= {f"{stack[1]}.{number}.{stack[2]}": expert for number, expert in enumerate(weight)}
        else:
            apart[name] = weight
    return apart


def heads_by_kind(config: Any) -> dict[str, Any]:
    """Return the settings in which SGLang takes heads that differ between the full and the windowed layers.

    transformers states them by layer. SGLang converts that for a multimodal config, and fails on a text model's.
    """
    if not getattr(config, "is_heterogeneous", False) or "full_attention" not in getattr(config, "layer_types", ()):
        return {}
    of_kind = {kind: config.per_layer_config[layer] for layer, kind in enumerate(config.layer_types)}
    full, windowed = of_kind["full_attention"], of_kind.get("sliding_attention", of_kind["full_attention"])
    settings: dict[str, Any] = {"per_layer_config": None}
    for prefix, own in (("", full), ("swa_", windowed)):
        settings |= {f"{prefix}head_dim": own.head_dim, f"{prefix}v_head_dim": own.head_dim}
        settings[f"{prefix}num_key_value_heads"] = own.num_key_value_heads
    return settings
