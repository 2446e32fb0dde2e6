"""The reference for router replay: transformers on one row at a time, with each family's weighing written out."""

from contextlib import ExitStack

import numpy as np
import torch

from hpo.protocol import pad_rows
from tests.support.plain import plain_log_probs


def _normalised(weights, least=0.0):
    return weights / (weights.sum(-1, keepdim=True) + least)


def _softmax_first(router, logits, experts):
    weights = logits.softmax(-1).gather(-1, experts)
    return _normalised(weights) if getattr(router, "norm_topk_prob", True) else weights


def _sigmoid(router, logits, experts, least=1e-20):
    return _normalised(logits.sigmoid().gather(-1, experts), least) * router.routed_scaling_factor


# By `model_type`, the weights of these experts, from the router and its first output.
WEIGHTS = {
    **dict.fromkeys(("mixtral", "qwen3_moe", "qwen3_5_moe_text", "qwen3_next", "olmoe"), _softmax_first),
    **dict.fromkeys(("glm4_moe", "deepseek_v3"), _sigmoid),
    "lfm2_moe": lambda router, logits, experts: _sigmoid(router, logits, experts, 1e-6),
    "gpt_oss": lambda router, logits, experts: logits.gather(-1, experts).softmax(-1),
    "gemma4_text": lambda router, p, experts: _normalised(p.gather(-1, experts)) * router.per_expert_scale[experts],
    "deepseek_v2": lambda router, logits, experts: (
        logits.softmax(-1).gather(-1, experts) * router.routed_scaling_factor
    ),
    "jamba": lambda router, logits, experts: logits.softmax(-1).gather(-1, experts),
}


def routed_row(model, prompt, response, forced=None):
    """A row's log-probs, and the experts that its routers chose. Tokens go to the `forced` ones that are not -1."""
    blocks = [block for block in model.modules() if hasattr(block, "experts")]
    outputs, own = [], []

    def before_experts(_, arguments):
        states, chosen, _ = arguments
        own.append(chosen[:-1].numpy())
        if forced is not None:
            given = torch.from_numpy(forced[:, len(own) - 1]).long()
            chosen = torch.cat([torch.where(given < 0, chosen[:-1], given), chosen[-1:]])
            router, output = outputs[-1]
            logits = output[0] if isinstance(output, tuple) else output
            return states, chosen, WEIGHTS[model.config.model_type](router, logits, chosen)
        return None

    with ExitStack() as hooks:
        for block in blocks:
            router = block.router if hasattr(block, "router") else block.gate
            hooks.enter_context(router.register_forward_hook(lambda part, _, output: outputs.append((part, output))))
            hooks.enter_context(block.experts.register_forward_pre_hook(before_experts))
        log_probs = plain_log_probs(model, [prompt], [response])[0][0]
    return log_probs, np.stack(own, axis=1).astype(np.int8)


def routed_rows(model, prompts, responses, forced=None):
    """The same for several rows, with the log-probs padded."""
    rows = zip(prompts, responses, forced or [None] * len(prompts), strict=True)
    log_probs, experts = zip(*(routed_row(model, *row) for row in rows), strict=True)
    return pad_rows(log_probs), list(experts)


def same_experts(got, want):
    """Whether two lists of rows have the same experts, in whatever order a token lists its own."""
    return all(np.array_equal(np.sort(a), np.sort(b)) for a, b in zip(got, want, strict=True))
