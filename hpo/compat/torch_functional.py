"""`utils.torch_functional`: masked statistics, log-probs, entropy and padding."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hpo.algorithms.masked import masked_mean, masked_sum, masked_var, masked_whiten
from hpo.protocol import pad_rows

__all__ = [
    "clip_by_value",
    "entropy_from_logits",
    "get_response_mask",
    "logprobs_from_logits",
    "masked_mean",
    "masked_sum",
    "masked_var",
    "masked_whiten",
    "pad_2d_list_to_length",
    "pad_sequence_to_length",
]


def clip_by_value(x: Tensor, tensor_min: Tensor, tensor_max: Tensor) -> Tensor:
    return x.clamp(tensor_min, tensor_max)


def logprobs_from_logits(logits: Tensor, labels: Tensor, inplace_backward: bool = True) -> Tensor:
    """`inplace_backward` only permits the logits to be overwritten, and they never are."""
    return logits.log_softmax(-1).gather(-1, labels[..., None])[..., 0]


def entropy_from_logits(logits: Tensor) -> Tensor:
    return torch.distributions.Categorical(logits=logits, validate_args=False).entropy()


def get_response_mask(response_id: Tensor, eos_token: int | list[int] = 2, dtype: torch.dtype = torch.int64) -> Tensor:
    """Return 1 up to each row's first end token, that one included."""
    is_end = torch.isin(response_id, response_id.new_tensor(eos_token))
    return (is_end.cumsum(-1) == is_end).to(dtype)


def pad_sequence_to_length(tensors: Tensor, max_seq_len: int, pad_token_id: int, left_pad: bool = False) -> Tensor:
    missing = max(max_seq_len - tensors.shape[-1], 0)
    return torch.nn.functional.pad(tensors, (missing, 0) if left_pad else (0, missing), value=pad_token_id)


def pad_2d_list_to_length(
    response: Sequence[Sequence[int]], pad_token_id: int, max_length: int | None = None
) -> Tensor:
    return pad_sequence_to_length(pad_rows(response, pad_token_id), max_length or 0, pad_token_id)
