"""The FLOPs that a training pass needs, and a device's peak FLOP rate."""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch

from hpo.attention.interface import language_model
from hpo.families.adapter import FAMILIES, family_of

# Dense FLOP/s from the makers' data sheets. The float32 rates are without TF32. The first matching name is used.
_PEAK_RATES = {
    torch.bfloat16: {"H100 PCIe": 756e12, "H100 NVL": 835e12, "H100": 989e12, "G?H200": 989e12, "A100": 312e12},
    torch.float32: {"H100 PCIe": 51e12, "H100 NVL": 60e12, "H100": 67e12, "A100": 19.5e12, "T4": 8.1e12},
}


@dataclass(frozen=True)
class CostModel:
    """FLOPs of the forward and backward matmuls. As is usual for MFU, recomputation and sliding windows are ignored."""

    token: float
    head: float = 0  # The output head's extra FLOPs for each predicted token.
    pair: float = 0  # Attention's FLOPs for each query-key pair.

    @classmethod
    def of(cls, model: Any) -> "CostModel":
        config, head = model.config.get_text_config(), model.get_output_embeddings()
        mixing = _mixing_by_adapter(config) if FAMILIES.find(config.model_type) else _mixing_by_convention(config)
        embeddings = {id(module.weight) for module in model.modules() if isinstance(module, torch.nn.Embedding)}

        def flops(name: str, weight: torch.Tensor) -> float:
            if weight.ndim < 2 or name.endswith("bias"):  # The biases of stacked experts have two dimensions.
                return 0
            # A layer's experts are stacked in one tensor, and a token goes through a few of them.
            is_stack = weight.ndim == 3 and mixing.experts_used and "conv" not in name
            share = mixing.experts_used / len(weight) if is_stack else 1
            return weight.numel() * share * (6 if weight.requires_grad else 4)

        weights = language_model(model).named_parameters()
        body = sum(flops(name, weight) for name, weight in weights if id(weight) not in embeddings)
        # The delta rule multiplies by its state three times: to recall a key's value, to write, and to read.
        return cls(body + 18 * mixing.state, 0 if head is None else flops("head", head.weight), 6 * mixing.pair_width)

    def of_prompt(self, length: int) -> float:
        return length * (self.token + self.pair * (length + 1) / 2)

    def of_response(self, prompt_length: int, length: int) -> float:
        return self.of_prompt(length) + length * (self.head + self.pair * prompt_length)


class _Mixing(NamedTuple):
    """What the shapes of a model's weights do not tell about its FLOPs."""

    pair_width: int  # The numbers in all queries and in all attention outputs of one token, over all layers.
    experts_used: int
    state: int = 0  # The numbers in all recurrent states.


def _mixing_by_adapter(config: Any) -> _Mixing:
    family, layers = family_of(config), range(config.num_hidden_layers)
    return _Mixing(
        sum(heads.queries * (heads.key_size + heads.value_size) for heads in map(family.heads, layers) if heads),
        max(family.experts(layer).per_token for layer in layers) or getattr(config, "num_experts_per_tok", 0),
        sum(family.mixer(layer).state for layer in layers if not family.heads(layer)),
    )


def _mixing_by_convention(config: Any) -> _Mixing:
    """Read a model that has no adapter by the names that most of transformers' configs use."""
    count = config.num_hidden_layers
    layers = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config] * count
    kinds = getattr(config, "layer_types", None) or ["attention"] * count
    width = 0
    for layer, kind in zip(layers, kinds, strict=False):
        heads = getattr(layer, "num_attention_heads", 0)
        if heads and "attention" in kind and "linear" not in kind:
            width += 2 * heads * (getattr(layer, "head_dim", None) or layer.hidden_size // heads)
    return _Mixing(width, getattr(config, "num_experts_per_tok", None) or 0)


@cache
def peak_flop_rate(device: torch.device, dtype: torch.dtype, matmul: Callable[..., torch.Tensor] = torch.mm) -> float:
    """Return the data sheet's FLOP/s for a known GPU, and otherwise the best rate of a few timed matmuls."""
    on_gpu = device.type == "cuda"
    if on_gpu:
        for name, rate in _PEAK_RATES.get(dtype, {}).items():
            if re.search(rf"\b{name}\b", torch.cuda.get_device_name(device)):  # "A100" must not match an RTX A1000.
                return rate
    size = 4096 if on_gpu else 768
    matrix = torch.ones(size, size, device=device, dtype=dtype if on_gpu else torch.float32)
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        matmul(matrix, matrix)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)
