"""Checking the attention kernel at the job's lengths, forward and backward, against softmax with an explicit mask."""

from collections.abc import Iterator
from functools import partial
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from hpo.attention.interface import packed_attention
from hpo.attention.kernel_choice import kernel_for
from hpo.attention.packing import Segment
from hpo.check.bounds import error_bound
from hpo.check.results import Result, Skipped, measured
from hpo.check.trial import Trial
from hpo.models.loading import head_sizes, load_model_config, own_device, why_not_packed

_ADVICE = (
    "If the kernel is flash-attn, uninstall that. Otherwise try another version of torch, or "
    "actor_rollout_ref.actor.fsdp_config.dtype=fp32, which uses another kernel on a GPU."
)


def run(trial: Trial) -> Iterator[Result]:
    config = load_model_config(trial.model)
    if reason := why_not_packed(trial.model, config):
        raise Skipped(f"this model uses transformers' own attention, because {reason}")
    device, dtype = own_device(trial.job_layout.device), getattr(torch, trial.dtype)
    prompt, response = trial.lengths(on_gpu=(8192, 4096), on_cpu=(1024, 512))
    spans = [range(*span) for span in pairwise(accumulate((prompt, response, response // 2 + 1, 1), initial=0))]
    heads, key_heads, size = head_sizes(config)
    generator = torch.Generator().manual_seed(0)
    shapes = [(spans[-1].stop, count, size) for count in (heads, key_heads, key_heads, heads)]
    inputs = [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]
    kernel = kernel_for(device, dtype, size).name

    own_window = getattr(config, "sliding_window", None)
    for window in [None, *[own_window] * bool(own_window and own_window < prompt + response)]:
        plain = partial(_plain, inputs, _visible(spans, window, device))
        exact = plain(torch.float32)
        error = _worst_error(_packed(inputs, spans, window), exact)
        bound = error_bound(trial.dtype, lambda: _worst_error(plain(dtype), exact))  # noqa: B023 (It is called now.)
        case = f"{prompt:,} + {response:,} tokens{f' and a window of {window:,}' if window else ''}"
        text = f"{kernel} at {case}, forward and backward, is off by {{}} at the worst token"
        yield measured("attention", text, error, bound, _ADVICE)


def _packed(inputs: list[Tensor], spans: list[range], window: int | None) -> list[Tensor]:
    """Return the output and the gradients. `inputs` are the queries, keys and values, and the output's gradient."""
    q, k, v = (each.detach().requires_grad_() for each in inputs[:3])
    segments = [Segment(spans[0], spans[0]), *(Segment(own, own, spans[0]) for own in spans[1:])]
    output = packed_attention(segments, q.device)(q, k, v, q.shape[-1] ** -0.5, window, 0)
    return [output.detach(), *torch.autograd.grad(output, (q, k, v), inputs[3])]


def _visible(spans: list[range], window: int | None, device: torch.device) -> Tensor:
    """Return which keys each query sees. The first span is the prompt, and the others are its responses."""
    part = torch.cat([torch.full([len(span)], number) for number, span in enumerate(spans)]).to(device)
    position = torch.cat([torch.arange(len(span)) + len(spans[0]) * (span is not spans[0]) for span in spans])
    position = position.to(device)
    seen = ((part == 0) | (part == part[:, None])) & (position <= position[:, None])
    return seen & (position > position[:, None] - window) if window else seen


def _plain(inputs: list[Tensor], visible: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """Compute the same results as `_packed` with plain softmax, one head at a time so that the scores fit in memory."""
    results = [torch.zeros_like(each, dtype=torch.float32) for each in (inputs[0], *inputs[:3])]
    heads, key_heads = inputs[0].shape[1], inputs[1].shape[1]
    for head in range(heads):
        places = head, *[head * key_heads // heads] * 2
        q, k, v = (each[:, n].to(dtype, copy=True).requires_grad_() for each, n in zip(inputs, places, strict=False))
        scores = (q @ k.T * q.shape[-1] ** -0.5).masked_fill(~visible, -torch.inf)
        output = scores.softmax(-1, dtype=torch.float32).to(dtype) @ v
        own = output.detach(), *torch.autograd.grad(output, (q, k, v), inputs[3][:, head].to(dtype))
        for total, place, result in zip(results, (head, *places), own, strict=True):
            total[:, place] += result
    return results


def _worst_error(got: list[Tensor], want: list[Tensor]) -> float:
    """Return the largest relative error of any token. A fault in a few tokens would vanish in the overall norm."""
    errors = []
    for ours, exact in zip(got, want, strict=True):
        size = exact.norm(dim=(1, 2))
        errors.append((ours - exact).norm(dim=(1, 2)) / size.clamp(min=size.mean()))
    return torch.cat(errors).max().item()
