"""Faster products of a few tokens with a large weight, on x86 CPUs.

In `nn.Linear`'s operand order, the library takes longer to repack the weight than to multiply. MKL is much faster with
the operands swapped, which needs no copy of the weight. oneDNN is fastest on a copy that is packed ahead.
"""

import platform
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from hpo.models import cpu_matmul
from hpo.models.wrapping import wrap_for_inference
from hpo.plan.budgets import MOST_PACKED_BYTES

_TOKENS = range(2, 65)  # The token counts to speed up. Outside this range, the usual order is as fast.
_USUAL_TOKENS = 16  # oneDNN chooses the layout by this.
IS_AVAILABLE = platform.machine() == "x86_64" and torch.backends.mkl.is_available()


class PackedLinear:
    """A linear layer's forward pass through oneDNN, on a packed copy of its weight."""

    def __init__(self, linear: nn.Linear) -> None:
        self._linear, self._plain = linear, linear.forward
        self.forget()

    def forget(self) -> None:
        """Drop the copy. Call this when the weight changes."""
        self._packed: Tensor | None = None

    def __call__(self, inputs: Tensor) -> Tensor:
        if inputs.numel() // inputs.shape[-1] not in _TOKENS:
            return self._plain(inputs)
        if self._packed is None:
            self._packed = torch.ops.mkldnn._reorder_linear_weight(self._linear.weight.detach(), _USUAL_TOKENS)
        return cpu_matmul.onednn_linear(inputs, self._packed, self._linear.bias)


def use_small_batch_matmul(model: nn.Module, packs: bool = False) -> list[PackedLinear]:
    """Patch the model's CPU linear layers. With `packs`, the caller must tell the results when the weights change."""
    linears = [module for module in model.modules() if type(module) is nn.Linear and module.weight.is_cpu]
    sizes = {linear: linear.in_features * linear.out_features for linear in linears}
    packs &= sum(size * linear.weight.itemsize for linear, size in sizes.items()) <= MOST_PACKED_BYTES
    packed = []
    for linear, size in sizes.items() if IS_AVAILABLE else ():
        if packs and size >= cpu_matmul.LEAST_WEIGHTS and _onednn_is_fastest(linear.weight.dtype):
            packed.append(PackedLinear(linear))
            wrap_for_inference(linear, packed[-1])
        elif linear.weight.dtype == torch.float32:
            wrap_for_inference(linear, partial(_swapped, linear, linear.forward))
    return packed


def _swapped(linear: nn.Linear, plain: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    if (tokens := inputs.numel() // inputs.shape[-1]) not in _TOKENS:
        return plain(inputs)
    outputs = torch.mm(linear.weight, inputs.reshape(tokens, -1).T).T.contiguous()
    return (outputs if linear.bias is None else outputs.add_(linear.bias)).view(*inputs.shape[:-1], -1)


def _onednn_is_fastest(dtype: torch.dtype) -> bool:
    if dtype == torch.bfloat16:
        return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return dtype == torch.float32 and cpu_matmul.prefers_onednn()
