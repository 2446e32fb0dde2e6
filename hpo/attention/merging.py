"""Attention over a prefix tree on any device: a few kernel calls, whose results are merged by their log-sum-exp."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from hpo.attention.blocks import blocks_ahead, blocks_of
from hpo.attention.calls import Call, calls_by_tile, calls_in_rounds
from hpo.attention.kernels import Kernel, Scoring
from hpo.attention.packing import Segment

# A function from the device, the dtype, the head size and whether scores have a soft cap.
KernelChoice = Callable[[torch.device, torch.dtype, int, bool], Kernel]


class TreeAttention:
    """The attention of one forward pass. Its calls are worked out once for each kind of layer."""

    def __init__(
        self, segments: Sequence[Segment], kernel: Kernel | KernelChoice, both_ways: Sequence[range] = ()
    ) -> None:
        self._segments, self._kernel, self._both_ways = segments, kernel, both_ways
        self._calls: dict[tuple[Kernel, int | None], list[Call]] = {}

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
        layer: int,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        value_size, size, kernel = value.shape[-1], max(key.shape[-1], value.shape[-1]), self._kernel
        if not isinstance(kernel, Kernel):
            kernel = kernel(query.device, query.dtype, size, bool(softcap))
        if softcap and not kernel.has_softcap:
            raise ValueError(f"A soft cap cannot be applied by {kernel.name}")
        # The kernels take one head size. Zeros change neither a score nor the rest of the output.
        inputs = (
            each if each.shape[-1] == size else pad(each, (0, size - each.shape[-1])) for each in (query, key, value)
        )
        if kernel.is_variable_length:  # A view of a fused projection may not be aligned as a GPU's kernel needs.
            inputs = (each.contiguous() for each in inputs)
        calls = self.calls(kernel, window, query.device)
        output = _Merged.apply(*inputs, sinks, kernel, calls, Scoring(scale, softcap))
        return output if value_size == size else output[..., :value_size]

    def calls(self, kernel: Kernel, window: int | None, device: torch.device) -> list[Call]:
        if (kernel, window) not in self._calls:
            blocks = [*blocks_of(self._segments, window), *blocks_ahead(self._segments, self._both_ways)]
            work = blocks, len(self._segments), window, device
            self._calls[kernel, window] = (
                calls_in_rounds(*work) if kernel.is_variable_length else calls_by_tile(*work, kernel.holds_scores)
            )
        return self._calls[kernel, window]


class _Merged(torch.autograd.Function):
    """One autograd function for all the calls, because no kernel gives a gradient for its log-sum-exp.

    When a kernel's backward is given the merged output and log-sum-exp instead of a call's own, it returns exactly that
    call's share of the gradient. A sink is one more score, with a value of zero.
    """

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        kernel: Kernel,
        calls: list[Call],
        scoring: Scoring,
    ) -> Tensor:
        parts = (kernel.forward(q[call.queries], k[call.keys], v[call.keys], call, scoring) for call in calls)
        if len(calls) == 1:
            output, lse = next(parts)
        else:
            precise = torch.promote_types(q.dtype, torch.float32)
            output, lse = q.new_empty(q.shape, dtype=precise), q.new_empty(q.shape[:2], dtype=precise)
            for call, (part, part_lse) in zip(calls, parts, strict=True):
                _merge(output, lse, part.to(precise), part_lse, call)
        if sinks is not None:
            output = output * torch.sigmoid(lse - sinks)[..., None]
            lse = torch.logaddexp(lse, sinks.to(lse.dtype))
        output = output.to(q.dtype)
        ctx.save_for_backward(q, k, v, sinks, output, lse)
        ctx.kernel, ctx.calls, ctx.scoring = kernel, calls, scoring
        return output

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, output, lse = ctx.saved_tensors
        grad = grad_outputs[0].contiguous()

        def share_of(call: Call) -> tuple[Tensor, ...]:
            rows, keys = call.queries, call.keys
            tensors = grad[rows], q[rows], k[keys], v[keys], output[rows], lse[rows]
            return ctx.kernel.backward(*tensors, call, ctx.scoring)

        if len(ctx.calls) == 1 and len(q) == len(k):
            grads = share_of(ctx.calls[0])
        else:
            grads = tuple(torch.zeros_like(each, dtype=lse.dtype) for each in (q, k, v))
            for call in ctx.calls:
                for total, index, part in zip(grads, (call.queries, call.keys, call.keys), share_of(call), strict=True):
                    if isinstance(index, slice):
                        total[index].add_(part)
                    else:
                        total.index_add_(0, index, part.to(total.dtype))
        of_sinks = None
        if ctx.needs_input_grad[3]:
            of_sinks = -((sinks - lse).exp() * (grad.to(lse.dtype) * output).sum(-1)).sum(0).to(sinks.dtype)
        return *(each.to(q.dtype) for each in grads), of_sinks, None, None, None


def _merge(output: Tensor, lse: Tensor, part: Tensor, part_lse: Tensor, call: Call) -> None:
    """Add one call's result to those of the calls before it."""
    rows = call.queries
    if not call.starts_queries:
        earlier = lse[rows]
        part = output[rows].lerp_(part, torch.sigmoid(part_lse - earlier)[..., None])
        part_lse = torch.logaddexp(earlier, part_lse)
    output[rows], lse[rows] = part, part_lse
