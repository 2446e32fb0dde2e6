"""The kernels beneath attention, which alone differ between devices. Each runs one call, forward or backward."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hpo.attention.calls import Call
from hpo.config.gpus import AMPERE


class Scoring(NamedTuple):
    """How the product of a query and a key becomes a score: times `scale`, and then softcap * tanh(x / softcap)."""

    scale: float
    softcap: float | None = None


class Kernel(ABC):
    """Tensors are [tokens, heads, head size], and a log-sum-exp of scores is [tokens, heads]."""

    name: str
    is_variable_length = False  # Whether a call may hold several blocks.
    holds_scores = False  # Whether it needs memory for all of a call's scores.
    has_softcap = False

    @abstractmethod
    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: Call, scoring: Scoring) -> tuple[Tensor, Tensor]:
        """Return the output and the log-sum-exp."""

    @abstractmethod
    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, output: Tensor, lse: Tensor, call: Call, scoring: Scoring
    ) -> tuple[Tensor, ...]:
        """Return this call's share of the gradients of q, k and v, given the output and log-sum-exp of all calls."""


def visible(queries: int, keys: int, lead: int, window: int | None, device: torch.device) -> Tensor:
    """Return a mask of the keys that each query sees, if the first query is `lead` positions past the first key."""
    seen = torch.ones(queries, keys, dtype=torch.bool, device=device).tril(lead)
    return seen if window is None else seen.triu(lead - window + 1)


def _hidden(q: Tensor, k: Tensor, call: Call) -> Tensor:
    return ~visible(len(q), len(k), len(k) - len(q), call.window, q.device)


class CpuFlash(Kernel):
    """SDPA's kernel for the CPU. It is called directly, because SDPA does not return the log-sum-exp."""

    name = "the CPU kernel"

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: Call, scoring: Scoring) -> tuple[Tensor, Tensor]:
        output, lse = self._run(torch.ops.aten._scaled_dot_product_flash_attention_for_cpu, call, scoring, q, k, v)
        return output, lse

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, output: Tensor, lse: Tensor, call: Call, scoring: Scoring
    ) -> tuple[Tensor, ...]:
        operator = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        # In bfloat16 this operator is ten times as slow, even on a CPU that has instructions for that type.
        tensors = (each.to(lse.dtype) for each in (grad, q, k, v, output, lse))
        return self._run(operator, call, scoring, *tensors, first=1)

    def _run(self, operator: Any, call: Call, scoring: Scoring, *tensors: Tensor, first: int = 0) -> tuple[Tensor, ...]:
        q, k = tensors[first : first + 2]
        mask = q.new_zeros(len(q), len(k)).masked_fill_(_hidden(q, k, call), -torch.inf) if call.window else None
        inputs = (tensor.transpose(0, 1)[None] for tensor in tensors)
        results = operator(*inputs, 0.0, call.causal and mask is None, attn_mask=mask, scale=scoring.scale)
        return tuple(result[0].transpose(0, 1) for result in results)


class Products(Kernel):
    """Plain matrix products, which serve any device, type and head size."""

    name = "matrix products"
    holds_scores = has_softcap = True

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: Call, scoring: Scoring) -> tuple[Tensor, Tensor]:
        scores = self._mask(self._scores(q, k, scoring), q, k, call)
        lse = scores.logsumexp(-1, keepdim=True)
        output = precise_product(scores.sub_(lse).exp_(), v.transpose(0, 1))
        return _by_token(output, len(q)), _by_token(lse, len(q))[..., 0]

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, output: Tensor, lse: Tensor, call: Call, scoring: Scoring
    ) -> tuple[Tensor, ...]:
        scores, heads = self._scores(q, k, scoring), k.shape[1]
        slope = (1 - (scores / scoring.softcap).square_()).mul_(scoring.scale) if scoring.softcap else scoring.scale
        weights = self._mask(scores, q, k, call).sub_(_by_key_head(lse[..., None], heads)).exp_()
        mean = _by_key_head((grad.to(lse.dtype) * output).sum(-1, keepdim=True), heads)
        grad = _by_key_head(grad, heads)
        by_product = precise_product(grad, v.permute(1, 2, 0)).sub_(mean).mul_(weights).mul_(slope)
        return (
            _by_token(precise_product(by_product, k.transpose(0, 1)), len(q)),
            precise_product(by_product.mT, _by_key_head(q, heads)).transpose(0, 1),
            precise_product(weights.mT, grad).transpose(0, 1),
        )

    def _scores(self, q: Tensor, k: Tensor, scoring: Scoring) -> Tensor:
        products, cap = precise_product(_by_key_head(q, k.shape[1]), k.permute(1, 2, 0)), scoring.softcap
        return products.mul_(scoring.scale / cap).tanh_().mul_(cap) if cap else products.mul_(scoring.scale)

    def _mask(self, scores: Tensor, q: Tensor, k: Tensor, call: Call) -> Tensor:
        if call.causal:
            scores.view(-1, len(q), len(k)).masked_fill_(_hidden(q, k, call), -torch.inf)
        return scores


def _by_key_head(tensor: Tensor, key_heads: int) -> Tensor:
    """Make the query heads of each key head into rows of one matrix, so that keys are not repeated for them."""
    return tensor.transpose(0, 1).reshape(key_heads, -1, tensor.shape[-1])


def _by_token(tensor: Tensor, tokens: int) -> Tensor:
    return tensor.view(-1, tokens, tensor.shape[-1]).transpose(0, 1)


def precise_product(left: Tensor, right: Tensor) -> Tensor:
    """Return `torch.bmm` in at least float32. Some models' scores are in the hundreds, too coarse in bfloat16."""
    # Before Ampere, torch has no product of bfloat16 matrices with a result in float32.
    if right.is_cuda and right.itemsize == 2 and torch.cuda.get_device_capability(right.device) >= AMPERE:
        return torch.bmm(left.to(right.dtype), right, out_dtype=torch.float32)
    precise = torch.promote_types(right.dtype, torch.float32)
    return torch.bmm(left.to(precise), right.to(precise))


def _reach(call: Call) -> dict[str, int]:
    """Return how far a query sees to each side, as FlashAttention takes it. -1 is no limit."""
    return {"window_size_left": (call.window or 0) - 1, "window_size_right": 0 if call.causal else -1}


class TorchFlash(Kernel):
    """The FlashAttention inside torch. Its public form, `varlen_attn`, cannot be given another call's log-sum-exp."""

    name = "torch's FlashAttention"
    is_variable_length = True

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: Call, scoring: Scoring) -> tuple[Tensor, Tensor]:
        output, lse, *_ = torch.ops.aten._flash_attention_forward(
            q, k, v, *self._mask(call), False, scale=scoring.scale, **_reach(call)
        )
        return output, lse.T

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, output: Tensor, lse: Tensor, call: Call, scoring: Scoring
    ) -> tuple[Tensor, ...]:
        dropout_state = torch.zeros(2, dtype=torch.uint64, device=q.device), torch.empty(0, device=q.device)
        tensors = grad, q, k, v, output, lse.T.contiguous()
        return torch.ops.aten._flash_attention_backward(
            *tensors, *self._mask(call), *dropout_state, scale=scoring.scale, **_reach(call)
        )

    def _mask(self, call: Call) -> tuple[Any, ...]:
        return *(call.lengths or ()), 0.0, call.causal and call.window is None


class FlashAttn(Kernel):
    """The flash-attn package, from version 2.7 on, beneath its own autograd function."""

    name = "flash-attn"
    is_variable_length = has_softcap = True

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: Call, scoring: Scoring) -> tuple[Tensor, Tensor]:
        from flash_attn.flash_attn_interface import _flash_attn_varlen_forward

        output, lse, *_ = _flash_attn_varlen_forward(q, k, v, *call.lengths or (), **self._options(call, scoring))
        return output, lse.T

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, output: Tensor, lse: Tensor, call: Call, scoring: Scoring
    ) -> tuple[Tensor, ...]:
        from flash_attn.flash_attn_interface import _flash_attn_varlen_backward

        grads = tuple(map(torch.empty_like, (q, k, v)))
        options = self._options(call, scoring) | {"deterministic": torch.are_deterministic_algorithms_enabled()}
        _flash_attn_varlen_backward(grad, q, k, v, output, lse.T.contiguous(), *grads, *call.lengths or (), **options)
        return grads

    def _options(self, call: Call, scoring: Scoring) -> dict[str, Any]:
        scores = {"softmax_scale": scoring.scale, "softcap": scoring.softcap or 0.0, "alibi_slopes": None}
        return {"dropout_p": 0.0, "causal": call.causal, **_reach(call), **scores}


CPU_FLASH, PRODUCTS, TORCH_FLASH, FLASH_ATTN = CpuFlash(), Products(), TorchFlash(), FlashAttn()
