"""The reference for every fast path: transformers as it comes, on padded rows."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from hpo.protocol import pad_rows
from tests.support.tiny import END

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def load_plain(folder, **settings):
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", **settings).eval()


def plain_log_probs(model, prompts, responses, temperature=1.0):
    """Log-probs and entropies of the responses, [rows, longest response], with 0 on the padding."""
    rows = [np.concatenate(pair) for pair in zip(prompts, responses, strict=True)]
    inputs = {"input_ids": pad_rows(rows, END), "attention_mask": pad_rows(map(np.ones_like, rows))}
    logits = model(**{name: tensor.to(model.device) for name, tensor in inputs.items()}).logits
    log_probs, entropies = [], []
    for row, prompt, response in zip(logits, prompts, responses, strict=True):
        log_softmax = (row[len(prompt) - 1 :][: len(response)] / temperature).log_softmax(-1)
        log_probs.append(log_softmax[range(len(response)), response.tolist()])
        entropies.append(-(log_softmax.exp() * log_softmax).sum(-1))
    return pad_rows(log_probs), pad_rows(entropies)


def gradient(model):
    """The gradient as one float64 vector. It is then cleared."""
    parts = [(torch.zeros_like(p) if p.grad is None else p.grad).double().flatten().cpu() for p in model.parameters()]
    model.zero_grad()
    return torch.cat(parts)


def relative_error(got, want):
    assert want.norm() > 0
    return ((got.double() - want.double()).norm() / want.double().norm()).item()


def assert_same_gradient(got, want):
    assert relative_error(got, want) <= 1e-5
