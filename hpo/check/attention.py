"""Checking attention over a tree at the job's lengths, forward and backward, against softmax with an explicit mask."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hpo.attention.interface import packed_attention
from hpo.attention.kernel_choice import kernel_for
from hpo.attention.packing import PackedRows, pack
from hpo.check.bounds import error_bound
from hpo.check.results import Result, Skipped, measured
from hpo.check.steps import branching_rows
from hpo.check.trial import Trial
from hpo.families.adapter import FAMILIES
from hpo.families.parts import Heads
from hpo.models.loading import load_model_config, own_device, why_not_packed

_ADVICE = (
    "If the kernel is flash-attn, uninstall that. Otherwise try another version of torch, or "
    "actor_rollout_ref.actor.fsdp_config.dtype=fp32, which uses another kernel on a GPU."
)
_SOFTCAP = 2.0  # A model's own cap is too wide to change the scores of random inputs.


class _Case(NamedTuple):
    """The attention of one kind of layer."""

    heads: Heads
    window: int | None
    softcap: float | None
    has_sinks: bool

    def features(self) -> str:
        named = [f"a window of {self.window:,}"] if self.window else []
        named += ["a soft cap"] * bool(self.softcap) + ["sinks"] * self.has_sinks
        return f"heads of {self.heads.key_size}{''.join(f' and {each}' for each in named)}"


def run(trial: Trial) -> Iterator[Result]:
    config = load_model_config(trial.model)
    if reason := why_not_packed(trial.model, config):
        raise Skipped(f"this model uses transformers' own attention, because {reason}")
    device, dtype = own_device(trial.job_layout.device), getattr(torch, trial.dtype)
    prompt, response = trial.lengths(on_gpu=(8192, 4096), on_cpu=(1024, 512))
    groups = branching_rows(1 << 30, [prompt, prompt // 4 + 1], response)
    prompts, responses = zip(*((context, each) for context, own in groups for each in own), strict=True)
    packed = pack(prompts, responses, [0] * len(prompts), device)

    for case in _cases(config.get_text_config().to_dict(), prompt + response):
        inputs = _inputs(case, len(packed.input_ids), device, dtype)
        plain = partial(_plain, case, inputs, _visible(packed, case.window))
        exact = plain(torch.float32)
        error = _worst_error(_packed(case, inputs, packed), exact)
        bound = error_bound(trial.dtype, lambda: _worst_error(plain(dtype), exact))  # noqa: B023 (It is called now.)
        kernel = kernel_for(device, dtype, max(case.heads.key_size, case.heads.value_size), bool(case.softcap))
        shape = f"a tree of {prompt:,} + {response:,} tokens, with {case.features()}"
        text = f"{kernel.name} on {shape}, forward and backward, is off by {{}} at the worst token"
        yield measured("attention", text, error, bound, _ADVICE)


def _cases(config: dict[str, Any], longest: int) -> Iterator[_Case]:
    family, window = FAMILIES.get(config["model_type"])(config), config.get("sliding_window")
    softcap = _SOFTCAP if config.get("attn_logit_softcapping") else None
    by_layer = filter(None, map(family.heads, range(config["num_hidden_layers"])))
    for heads in dict.fromkeys(each._replace(has_own_keys=True) for each in by_layer):
        for own_window in [None, *[window] * bool(window and window < longest)]:
            yield _Case(heads, own_window, softcap, "s_aux" in family.attention_arguments)


def _inputs(case: _Case, tokens: int, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """Return random queries, keys, values and sinks, and a gradient for the output."""
    (queries, keys, key_size, value_size, _), generator = case.heads, torch.Generator().manual_seed(0)
    shapes = [(tokens, queries, key_size), (tokens, keys, key_size), (tokens, keys, value_size), (1, queries, 1)]
    shapes.append((tokens, queries, value_size))
    return [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]


def _packed(case: _Case, inputs: list[Tensor], packed: PackedRows) -> list[Tensor]:
    """Return the output, and the gradients of the queries, keys and values and of any sinks."""
    q, k, v, sinks = leaves = [each.detach().requires_grad_() for each in inputs[:4]]
    attention, own_sinks = packed_attention(packed.segments, q.device), sinks.flatten() if case.has_sinks else None
    output = attention(q, k, v, q.shape[-1] ** -0.5, case.window, 0, case.softcap, own_sinks)
    return [output.detach(), *torch.autograd.grad(output, leaves[: 3 + case.has_sinks], inputs[4])]


def _visible(packed: PackedRows, window: int | None) -> Tensor:
    """Return which keys each query sees: those before it in any row that it is in."""
    position = packed.position_ids
    in_row = position.new_zeros(len(packed.paths), len(position), dtype=torch.float32)
    for row, own in enumerate(in_row):
        own[torch.from_numpy(packed.places(row)).to(own.device)] = 1
    seen = (in_row.T @ in_row > 0) & (position <= position[:, None])
    return seen & (position > position[:, None] - window) if window else seen


def _plain(case: _Case, inputs: list[Tensor], visible: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """Compute the same results as `_packed` with plain softmax, one head at a time so that the scores fit in memory."""
    results = [torch.zeros_like(each, dtype=torch.float32) for each in (inputs[4], *inputs[: 3 + case.has_sinks])]
    for head in range(case.heads.queries):
        places = head, *[head * case.heads.keys // case.heads.queries] * 2, head
        leaves = [each[:, n].to(dtype, copy=True).requires_grad_() for each, n in zip(inputs, places, strict=False)]
        q, k, v, sink = leaves
        scores = q @ k.T * q.shape[-1] ** -0.5
        scores = case.softcap * (scores / case.softcap).tanh() if case.softcap else scores
        scores = scores.masked_fill(~visible, -torch.inf)
        scores = torch.cat([scores, sink.expand(len(q), 1)], dim=1) if case.has_sinks else scores
        output = scores.softmax(-1, dtype=torch.float32)[:, : len(k)].to(dtype) @ v
        grads = torch.autograd.grad(output, leaves[: 3 + case.has_sinks], inputs[4][:, head].to(dtype))
        for total, place, result in zip(results, (head, *places), (output.detach(), *grads), strict=False):
            total[:, place] += result
    return results


def _worst_error(got: list[Tensor], want: list[Tensor]) -> float:
    """Return the largest relative error of any token. A fault in a few tokens would vanish in the overall norm."""
    errors = []
    for ours, exact in zip(got, want, strict=True):
        size = exact.norm(dim=(1, 2))
        errors.append((ours - exact).norm(dim=(1, 2)) / size.clamp(min=size.mean()))
    return torch.cat(errors).max().item()
