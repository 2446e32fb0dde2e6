"""Log-probs and entropies from hidden states, holding the logits of only a few tokens at a time."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hpo.families.adapter import family_of
from hpo.models.cpu_matmul import add_matmul_, matmul
from hpo.plan.budgets import head_chunk


class LogitTransform(NamedTuple):
    """What a model does to its head's output. The temperature comes after this."""

    scale: float = 1.0
    softcap: float | None = None

    @classmethod
    def of(cls, model: Any) -> "LogitTransform":
        """Return the transform of a packed model, as its family's adapter states it."""
        family = family_of(model.config.get_text_config())
        return cls(family.logit_scale(), family.logit_softcap())

    def apply_(self, logits: Tensor) -> Tensor:
        """Transform the head's output in place."""
        if self.softcap:
            return logits.mul_(self.scale / self.softcap).tanh_().mul_(self.softcap)
        return logits if self.scale == 1 else logits.mul_(self.scale)

    def slope(self, transformed: Tensor) -> Tensor | float:
        """Return the derivative of the transform, given its result."""
        return (1 - (transformed / self.softcap).square_()).mul_(self.scale) if self.softcap else self.scale


_IDENTITY = LogitTransform()


def chunked_head(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    temperature: float | Tensor,
    dtype: torch.dtype,
    chunk: int | None = None,
    transform: LogitTransform = _IDENTITY,
    observe: Callable[[Tensor], None] | None = None,
) -> tuple[Tensor, Tensor]:
    """Return each label's log-prob and the entropy, under softmax(transform(hidden @ weight.T) / temperature).

    `temperature` is a scalar or has a value for each token. The matmuls run in `dtype`, and everything after them
    in at least float32. `labels` may have several for each token, and `observe` sees each chunk's log-softmax.
    """
    chunk = chunk or head_chunk(hidden.device.type, len(weight))
    with torch.autocast(hidden.device.type, enabled=False):
        return _ChunkedHead.apply(hidden.to(dtype), weight, labels, temperature, chunk, transform, observe)


def log_probs_and_entropy(log_softmax: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    log_probs = log_softmax.gather(-1, _as_columns(labels)).view(labels.shape)
    return log_probs, -torch.linalg.vecdot(log_softmax.exp(), log_softmax)


def _as_columns(values: Tensor) -> Tensor:
    return values[:, None] if values.ndim == 1 else values


def _precise(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _divisor(temperature: float | Tensor, rows: slice) -> float | Tensor:
    return temperature[rows, None] if isinstance(temperature, Tensor) else temperature


def _chunks(tokens: int, chunk: int) -> Iterator[slice]:
    return (slice(start, start + chunk) for start in range(0, tokens, chunk))


def _logits(hidden: Tensor, weight: Tensor, transform: LogitTransform) -> Tensor:
    return transform.apply_(matmul(hidden, weight.T).to(_precise(hidden.dtype)))


class _ChunkedHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        temperature: float | Tensor,
        chunk: int,
        transform: LogitTransform,
        observe: Callable[[Tensor], None] | None,
    ) -> tuple[Tensor, Tensor]:
        log_probs, entropy = (
            hidden.new_empty(size, dtype=_precise(hidden.dtype)) for size in (labels.shape, len(hidden))
        )
        matrix = weight.to(hidden.dtype)
        for rows in _chunks(len(hidden), chunk):
            log_softmax = _logits(hidden[rows], matrix, transform).div_(_divisor(temperature, rows)).log_softmax(-1)
            log_probs[rows], entropy[rows] = log_probs_and_entropy(log_softmax, labels[rows])
            if observe:
                observe(log_softmax)
        ctx.save_for_backward(hidden, weight, labels, entropy)
        ctx.temperature, ctx.chunk, ctx.transform = temperature, chunk, transform
        ctx.set_materialize_grads(False)  # An entropy that is only logged then costs nothing in the backward pass.
        return log_probs, entropy

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        hidden, stored_weight, labels, entropy = ctx.saved_tensors
        weight = stored_weight.to(hidden.dtype)
        by_log_prob = entropy.new_zeros(labels.shape) if grads[0] is None else grads[0]
        by_log_prob, by_entropy = _as_columns(by_log_prob) / _divisor(ctx.temperature, slice(None)), grads[1]
        grad_hidden = torch.empty_like(hidden)
        grad_weight = torch.zeros_like(weight, dtype=entropy.dtype) if ctx.needs_input_grad[1] else None
        for rows in _chunks(len(hidden), ctx.chunk):
            logits = _logits(hidden[rows], weight, ctx.transform)
            slope = ctx.transform.slope(logits)
            log_softmax = logits.div_(_divisor(ctx.temperature, rows)).log_softmax(-1)
            del logits
            # With respect to the logits, the log-prob's gradient is onehot - p, and the entropy's -p (log p + entropy).
            factor = -by_log_prob[rows].sum(-1, keepdim=True)
            if by_entropy is not None:
                scale = by_entropy[rows, None] / -_divisor(ctx.temperature, rows)
                factor = (log_softmax + entropy[rows, None]).mul_(scale).add_(factor)
            grad = log_softmax.exp_().mul_(factor).scatter_add_(-1, _as_columns(labels)[rows], by_log_prob[rows])
            grad = (grad if ctx.transform == _IDENTITY else grad.mul_(slope)).to(hidden.dtype)
            grad_hidden[rows] = matmul(grad, weight)
            if grad_weight is not None:
                add_matmul_(grad_weight, grad.T, hidden[rows])
            del log_softmax, slope, factor, grad  # Free these before the next chunk is computed.
        return grad_hidden, None if grad_weight is None else grad_weight.to(stored_weight.dtype), *[None] * 5
