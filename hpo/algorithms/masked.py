"""Statistics over the unmasked entries of a tensor. All stay finite when nothing is unmasked."""

import torch
from torch import Tensor


def masked_sum(values: Tensor, mask: Tensor, axis: int | None = None) -> Tensor:
    # Use `where`, because a NaN at a masked entry would survive multiplication by zero.
    return (torch.where(mask.bool(), values, 0) * mask).sum(dim=axis)


def masked_mean(values: Tensor, mask: Tensor, axis: int | None = None) -> Tensor:
    count = mask.sum(dim=axis)
    return masked_sum(values, mask, axis) / torch.where(count > 0, count, 1)


def masked_var(values: Tensor, mask: Tensor, unbiased: bool = True) -> Tensor:
    return masked_sum((values - masked_mean(values, mask)) ** 2, mask) / (mask.sum() - int(unbiased)).clamp(min=1)


def masked_whiten(values: Tensor, mask: Tensor, shift_mean: bool = True) -> Tensor:
    """Scale the unmasked entries to variance 1 and, with `shift_mean`, shift them to mean 0."""
    precise = values.double()
    mean = masked_mean(precise, mask)
    whitened = (precise - mean) * torch.rsqrt(masked_var(precise, mask) + 1e-8)
    return (whitened if shift_mean else whitened + mean).to(values.dtype)
