"""Unpacking weights that are published in FP8 or MXFP4, any rows at a time.

transformers unpacks only whole models, and no FP8 matrix whose last block is partial.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hpo.models.model_files import LazyTensor

_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # The fourth bit of a value is its sign.
_EXPONENT_BIAS = 127


def can_dequantise(quantisation: Mapping[str, Any] | None) -> bool:
    """Return whether hpo unpacks the weights of a model that has this `quantization_config`."""
    return isinstance(quantisation, Mapping) and quantisation.get("quant_method") in ("fp8", "mxfp4")


def dequantised(tensors: Mapping[str, LazyTensor], quantisation: Mapping[str, Any]) -> dict[str, LazyTensor]:
    """Return a model's tensors with each quantised weight and its scales replaced by the weight in float32."""
    result, block = dict(tensors), quantisation.get("weight_block_size", (128, 128))
    for key, scales in tensors.items():
        if (name := key.removesuffix("_scale_inv")) != key and name in tensors:
            _check_blocks(name, tensors[name].shape, scales.shape, block)
            result[name] = LazyTensor(tensors[name].shape, partial(_read_fp8, tensors[name], scales, block))
            del result[key]
        elif (name := key.removesuffix("_scales")) != key and f"{name}_blocks" in tensors:
            packed = result.pop(f"{name}_blocks")
            experts, outputs, groups, group_bytes = packed.shape
            result[name] = LazyTensor(
                (experts, 2 * groups * group_bytes, outputs), partial(_read_mxfp4, packed, scales)
            )
            del result[key]
        elif key.endswith(".weight_scale"):  # Skipping it would leave the weight unscaled.
            raise ValueError(f"hpo cannot unpack the kind of quantisation that {key} is of. Use an unquantised model.")
    return result


def _check_blocks(name: str, shape: tuple[int, ...], scales: tuple[int, ...], block: Any) -> None:
    if torch.Size(scales).numel() == 1:
        return
    if not block or scales != (*shape[:-2], *(-(-size // each) for size, each in zip(shape[-2:], block, strict=True))):
        raise ValueError(f"{name} has the shape {shape} and {scales} scales, which do not fit blocks of {block}.")


def _read_fp8(weight: LazyTensor, scales: LazyTensor, block: Any, rows: Any) -> Tensor:
    values, factors = weight.read(rows).float(), scales.read(...)
    factors = (factors.float() - _EXPONENT_BIAS).exp2() if factors.dtype == torch.uint8 else factors.float()
    if factors.numel() == 1:
        return values * factors.reshape(())
    row_blocks, column_blocks = (
        torch.arange(size) // each for size, each in zip(weight.shape[-2:], block, strict=True)
    )
    is_stack = len(weight.shape) > 2  # The rows that are asked for are then whole matrices.
    by_row = factors[rows][..., row_blocks, :] if is_stack else factors[row_blocks[rows]]
    return values * by_row[..., column_blocks]


def _read_mxfp4(packed: LazyTensor, scales: LazyTensor, experts: Any) -> Tensor:
    """Return these experts as [experts, inputs, outputs]. A byte holds two values, and a group shares a power of 2."""
    codes, magnitudes = packed.read(experts), torch.tensor(_FP4_MAGNITUDES)
    table = torch.cat([magnitudes, -magnitudes])
    values = table[torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2).int()]
    return torch.ldexp(values, scales.read(experts).int()[..., None] - _EXPONENT_BIAS).flatten(-2).mT
