"""FlashAttention's variable-length kernels, under the names of torch's operators."""

from collections import Counter
from itertools import pairwise

import torch

from tests.support.fake_cuda import machine

_library = torch.library.Library("aten", "IMPL")
calls = Counter()  # Of "forward" and "backward", by the type of the queries.


def _check(q, k, v, starts_q, starts_k, max_q, max_k, dropout):
    """Raise for what the real kernel refuses, and for lengths with which it would silently skip tokens."""
    lengths_q, lengths_k = starts_q.diff(), starts_k.diff()
    needs = {
        "a GPU of Ampere or later": q.is_cuda and machine.capability() >= (8, 0),
        "fp16 or bf16 throughout": q.dtype == k.dtype == v.dtype and q.itemsize == 2,
        "offsets in int32": starts_q.dtype == starts_k.dtype == torch.int32,
        "a head size that is a multiple of 8, and at most 256": q.shape[-1] % 8 == 0 and q.shape[-1] <= 256,
        "a contiguous last dimension": all(each.stride(-1) == 1 for each in (q, k, v)),
        "key heads that divide the query heads": q.shape[1] % k.shape[1] == 0,
        "offsets that cover the tokens": (starts_q[-1], starts_k[-1]) == (len(q), len(k)),
        "the longest lengths": max_q >= lengths_q.max() and max_k >= lengths_k.max(),
        "no dropout, on the pretend GPU": dropout == 0,
    }
    for need, is_met in needs.items():
        if not is_met:
            raise RuntimeError(f"FlashAttention needs {need}")


def _sequences(starts_q, starts_k, is_causal, window_size_left=None, window_size_right=None, **others):
    """Each sequence's queries and keys, and the bias of a mask that is aligned at the bottom right."""
    if unknown := [name for name, value in others.items() if value is not None]:
        raise NotImplementedError(f"The pretend FlashAttention does not model {unknown}.")
    left, right = (-1 if each is None else each for each in (window_size_left, 0 if is_causal else window_size_right))
    spans = (pairwise(torch._C.TensorBase.tolist(each)) for each in (starts_q, starts_k))
    for (a, b), (c, d) in zip(*spans, strict=True):
        behind = torch.arange(a - b, 0)[:, None] - torch.arange(c - d, 0)
        hidden = ((behind > left) & (left >= 0)) | ((-behind > right) & (right >= 0))
        if b > a:
            yield slice(a, b), slice(c, d), torch.zeros(hidden.shape).masked_fill_(hidden, -torch.inf)


def _by_head(tokens, heads):
    """From [tokens, some heads, size] to [1, heads, tokens, size], in float32."""
    return tokens.float().repeat_interleave(heads // tokens.shape[1], dim=1).transpose(0, 1)[None]


def _forward(q, k, v, starts_q, starts_k, max_q, max_k, dropout, is_causal, debug, *, scale=None, **options):
    _check(q, k, v, starts_q, starts_k, max_q, max_k, dropout)
    calls["forward", q.dtype] += 1
    heads = q.shape[1]
    output, lse = torch.empty_like(q), q.new_empty(heads, len(q), dtype=torch.float32)
    for queries, keys, bias in _sequences(starts_q, starts_k, is_causal, **options):
        parts = (_by_head(each, heads) for each in (q[queries], k[keys], v[keys]))
        result = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*parts, attn_mask=bias, scale=scale)
        output[queries], lse[:, queries] = result[0][0].transpose(0, 1), result[1][0]
    return output, lse, q.new_zeros(2, dtype=torch.uint64), q.new_empty(0), q.new_empty(0)


def _backward(grad, q, k, v, output, lse, starts_q, starts_k, max_q, max_k, dropout, is_causal, *_, **options):
    _check(q, k, v, starts_q, starts_k, max_q, max_k, dropout)
    calls["backward", q.dtype] += 1
    heads, scale = q.shape[1], options.pop("scale", None)
    grads = [torch.zeros_like(each) for each in (q, k, v)]
    for queries, keys, bias in _sequences(starts_q, starts_k, is_causal, **options):
        parts = (_by_head(each, heads) for each in (grad[queries], q[queries], k[keys], v[keys], output[queries]))
        results = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *parts, lse[None, :, queries], 0.0, False, attn_mask=bias, scale=scale
        )
        for total, span, result in zip(grads, (queries, keys, keys), results, strict=True):
            total[span] = result[0].transpose(0, 1).unflatten(1, (total.shape[1], -1)).sum(2)
    return tuple(grads)


def install():
    _library.impl("_flash_attention_forward", _forward, "CPU")
    _library.impl("_flash_attention_backward", _backward, "CPU")
