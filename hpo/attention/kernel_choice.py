"""Choosing the fastest kernel that a device has, and proving it on first use."""

import logging
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hpo.attention.kernels import CPU_FLASH, FLASH_ATTN, PRODUCTS, TORCH_FLASH, Kernel
from hpo.attention.merging import TreeAttention
from hpo.attention.packing import Segment, pack
from hpo.config.gpus import AMPERE
from hpo.errors import HpoError

logger = logging.getLogger(__name__)

# The test cases, as (prompt length, response lengths, window). Torch chooses among its kernels by shape, so there are
# blocks with one query, with fewer than 128 and with more.
_TRIALS = ((9, (4, 7), None), (9, (1, 7), 5), (200, (1, 150, 160, 7), None), (200, (1, 150, 160, 7), 140))
_TOLERANCE = 0.05  # Rounding to bfloat16 moves a token's result by under 1%, and a wrong mask by tens of percent.


def kernel_for(device: torch.device, dtype: torch.dtype, head_size: int, has_softcap: bool = False) -> Kernel:
    if device.type == "cpu":
        kernel: Kernel = CPU_FLASH
    else:
        kernel = best_kernel(device, dtype) if head_size % 8 == 0 and head_size <= 256 else PRODUCTS
    return PRODUCTS if has_softcap and not kernel.has_softcap else kernel


@cache
def best_kernel(device: torch.device, dtype: torch.dtype) -> Kernel:
    """Return the fastest kernel that gives correct results on this GPU in this dtype."""
    if device.type != "cuda" or dtype.itemsize > 2 or torch.cuda.get_device_capability(device) < AMPERE:
        return PRODUCTS
    try:
        check_kernel(FLASH_ATTN, device, dtype)
        return FLASH_ATTN
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # A build for another torch or another GPU fails in many ways.
        # A missing module needs no warning: flash-attn-4 has the same package name, and does not provide it.
        if not (isinstance(error, ModuleNotFoundError) and str(error.name).split(".")[0] == "flash_attn"):
            logger.warning("flash-attn does not work here, so attention uses torch's own kernel: %s", error)
    check_kernel(TORCH_FLASH, device, dtype)
    return TORCH_FLASH


def check_kernel(kernel: Kernel, device: torch.device, dtype: torch.dtype) -> None:
    """Raise unless the kernel's output and gradients match those of plain products in float32."""
    check_attention(partial(TreeAttention, kernel=kernel), kernel.name, device, dtype, kernel.has_softcap)


def check_attention(
    attention_of: Callable[[Sequence[Segment]], Callable[..., Tensor]],
    name: str,
    device: torch.device,
    dtype: torch.dtype,
    has_softcap: bool = False,
) -> None:
    """Run the test cases. A kernel that masked or laid out anything in another way would silently corrupt training."""
    cases = [(trial, dict[str, Any]()) for trial in _TRIALS] + [(_TRIALS[0], {"softcap": 1.0})] * has_softcap
    # The first call happens inside a layer, so these hooks hide the test's tensors from its activation checkpoint.
    own_tensors = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False), own_tensors:
        for (prompt, lengths, window), options in cases:
            responses = [np.full(length, number) for number, length in enumerate(lengths)]
            packed = pack([np.arange(prompt)] * len(lengths), responses, [0] * len(lengths), torch.device("cpu"))
            generator, tokens = torch.Generator().manual_seed(0), len(packed.input_ids)
            inputs = [torch.randn(tokens, n, 64, generator=generator).to(device, dtype) for n in (4, 2, 2, 4)]
            got = _output_and_gradients(partial(attention_of(packed.segments), **options), inputs, window)
            plain = partial(TreeAttention(packed.segments, PRODUCTS), **options)
            for part, want in _output_and_gradients(plain, [each.float() for each in inputs], window).items():
                # Compare token by token, because a fault in a few tokens would vanish in the overall norm.
                error, size = (got[part] - want).norm(dim=(1, 2)), want.norm(dim=(1, 2))
                if not (error <= _TOLERANCE * size.clamp(min=size.mean())).all():
                    case = "a soft cap" if options else f"a window of {window}" if window else "no window"
                    raise HpoError(
                        f"Attention by {name} disagrees with plain matrix products on {device} in {part}, for a "
                        f"prompt of {prompt} tokens and {case}. Try another version of it."
                    )


def _output_and_gradients(
    attention: Callable[..., Tensor], inputs: list[Tensor], window: int | None
) -> dict[str, Tensor]:
    """Run attention forward and backward. `inputs` are the queries, keys, values and the output's gradient."""
    q, k, v = (each.detach().requires_grad_() for each in inputs[:3])
    output = attention(q, k, v, 0.125, window, 0)
    results = output.detach(), *torch.autograd.grad(output, (q, k, v), inputs[3])
    names = "the output", "the queries' gradient", "the keys' gradient", "the values' gradient"
    return {name: result.float() for name, result in zip(names, results, strict=True)}
