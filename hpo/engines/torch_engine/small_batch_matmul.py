"""Faster products of a few tokens with a large weight, on x86 CPUs.

In `nn.Linear`'s operand order, the library takes longer to repack the weight than to multiply. With the operands
swapped, MKL is much faster and needs no copy of the weight. A copy that is packed ahead is faster still.
"""

import platform
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from hpo.models import cpu_matmul
from hpo.models.wrapping import wrap_for_inference
from hpo.plan.budgets import MOST_PACKED_BYTES

_TOKENS = range(2, 65)  # The token counts to speed up. Outside this range, the usual order is as fast.
_MKL_TOKENS = range(9, 17)  # MKL packs for one count, the last of these. With more tokens, packing gains nothing.
_CALLS_BEFORE_PACKING = 8  # Packing takes about as long as it saves in so many calls.
IS_AVAILABLE = platform.machine() == "x86_64" and torch.backends.mkl.is_available()


class SmallBatchLinear:
    """A linear layer's forward pass in the engine."""

    def __init__(self, linear: nn.Linear, may_pack: bool) -> None:
        self._linear, self._plain, self._may_pack = linear, linear.forward, may_pack
        self._uses_mkl = linear.weight.dtype == torch.float32 and not cpu_matmul.prefers_onednn()
        self.forget()

    def forget(self) -> None:
        """Drop the packed copy. Call this before the weight changes."""
        self._packed: Callable[[Tensor], Tensor] | None = None
        self._calls = 0

    def __call__(self, inputs: Tensor) -> Tensor:
        linear, tokens = self._linear, inputs.numel() // inputs.shape[-1]
        if tokens not in _TOKENS:
            return self._plain(inputs)
        if self._may_pack and (tokens in _MKL_TOKENS or not self._uses_mkl):
            self._calls += 1
            if self._calls == _CALLS_BEFORE_PACKING:
                self._packed = self._pack()
            if self._packed:
                return self._packed(inputs)
        if not self._uses_mkl:
            return self._plain(inputs)
        outputs = torch.mm(linear.weight, inputs.reshape(tokens, -1).T).T.contiguous()
        return (outputs if linear.bias is None else outputs.add_(linear.bias)).view(*inputs.shape[:-1], -1)

    def _pack(self) -> Callable[[Tensor], Tensor]:
        weight, bias, most = self._linear.weight.detach(), self._linear.bias, _MKL_TOKENS[-1]
        if not self._uses_mkl:
            packed = torch.ops.mkldnn._reorder_linear_weight(weight, most)
            return partial(cpu_matmul.onednn_linear, weight=packed, bias=bias)
        packed, multiply = torch.ops.mkl._mkl_reorder_linear_weight(weight, most), torch.ops.mkl._mkl_linear.default

        def by_mkl(inputs: Tensor) -> Tensor:
            if (tokens := inputs.numel() // inputs.shape[-1]) == most:
                return multiply(inputs, packed, weight, bias, most)
            padded = pad(inputs.reshape(tokens, -1), (0, 0, 0, most - tokens))
            return multiply(padded, packed, weight, bias, most)[:tokens].view(*inputs.shape[:-1], -1)

        return by_mkl


def use_small_batch_matmul(model: nn.Module, packs: bool = False) -> list[SmallBatchLinear]:
    """Patch the model's CPU linear layers. With `packs`, the caller must tell each patch when the weights change."""
    linears = [module for module in model.modules() if type(module) is nn.Linear and module.weight.is_cpu]
    sizes = {linear: linear.in_features * linear.out_features for linear in linears}
    packs &= sum(size * linear.weight.itemsize for linear, size in sizes.items()) <= MOST_PACKED_BYTES
    patches = []
    for linear, size in sizes.items() if IS_AVAILABLE else ():
        if linear.weight.dtype == torch.float32 or (linear.weight.dtype == torch.bfloat16 and _has_bfloat16()):
            patches.append(SmallBatchLinear(linear, packs and size >= cpu_matmul.LEAST_WEIGHTS))
            wrap_for_inference(linear, patches[-1])
    return patches


def _has_bfloat16() -> bool:
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
