"""The fastest float32 product that torch has for this CPU.

torch's own is MKL's, which uses AVX-512 only on Intel's CPUs. On AMD's, oneDNN's is about twice as fast. The choice
goes by the CPU and never by a timing, so that a resumed run rounds as the first one did.
"""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hpo.models.wrapping import wrap_forward

LEAST_WEIGHTS = 1 << 16  # With fewer, a call to oneDNN costs more than the product.
_CPU_INFO = Path("/proc/cpuinfo")


@cache
def prefers_onednn() -> bool:
    has_avx512 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_avx512 and _CPU_INFO.exists() and "AuthenticAMD" in _CPU_INFO.read_text()


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right` for two matrices, on any device. It records no gradient."""
    return onednn_linear(left, right.T) if _suits(right) and prefers_onednn() else left @ right


def add_matmul_(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add `left @ right` to `total`, which may have a more precise type."""
    if total.dtype == left.dtype and not (_suits(total) and prefers_onednn()):
        total.addmm_(left, right)
        return
    rows = max(LEAST_WEIGHTS * 16 // total.shape[1], 1) if total.is_cpu else len(total)  # A block fits in cache.
    for block, own in zip(total.split(rows), left.split(rows), strict=True):
        block += matmul(own, right)


def use_fastest_matmul(model: nn.Module) -> None:
    """Send the model's large float32 linear layers through oneDNN, forward and backward, if that suits this CPU."""
    for module in model.modules() if prefers_onednn() else ():
        if type(module) is nn.Linear and module.weight.numel() >= LEAST_WEIGHTS:
            wrap_forward(module, _forward)


def _suits(matrix: Tensor) -> bool:
    return matrix.is_cpu and matrix.dtype == torch.float32 and matrix.numel() >= LEAST_WEIGHTS


def _forward(linear: nn.Linear, plain: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    if _suits(linear.weight) and inputs.numel() and not torch.is_autocast_enabled("cpu"):
        return _Linear.apply(inputs, linear.weight, linear.bias)
    return plain(inputs)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        needs_inputs = ctx.needs_input_grad[1]  # A frozen layer keeps no activations.
        ctx.save_for_backward(inputs if needs_inputs else None, weight)
        return onednn_linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), flat = ctx.saved_tensors, grads[0].reshape(-1, grads[0].shape[-1])
        of_inputs, of_weight, of_bias = ctx.needs_input_grad
        return (
            onednn_linear(grads[0], weight.T) if of_inputs else None,
            onednn_linear(flat.T, inputs.reshape(len(flat), -1).T) if of_weight else None,
            flat.sum(0) if of_bias else None,
        )
