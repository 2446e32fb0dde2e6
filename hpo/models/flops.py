"""The arithmetic that a training pass needs and the rate that a device offers, for `perf/mfu`."""

import time
from functools import cache
from typing import Any

import torch

from hpo.models.token_models import Rows

# Dense bfloat16 FLOP/s from the makers' data sheets. The first name that matches counts.
_PEAK_RATES = {"H100 PCIe": 756e12, "H100 NVL": 835e12, "H100": 989e12, "H200": 989e12, "A100": 312e12}


class FlopCounter:
    """Forward and backward matrix products. As is usual for MFU, recomputation and sliding windows do not count."""

    def __init__(self, model: Any) -> None:
        config, head = model.config.get_text_config(), model.get_output_embeddings()
        embeddings = {id(module.weight) for module in model.modules() if isinstance(module, torch.nn.Embedding)}
        matrices = [p for p in model.base_model.parameters() if p.ndim > 1 and id(p) not in embeddings]
        experts_used = getattr(config, "num_experts_per_tok", None)
        # A layer's experts are stacked in one tensor, and a token goes through a few of them.
        self._body = sum(p[0].numel() * experts_used if p.ndim == 3 and experts_used else p.numel() for p in matrices)
        self._head = 0 if head is None else head.weight.numel()
        heads = getattr(config, "num_attention_heads", 0)
        width = heads * (getattr(config, "head_dim", None) or config.hidden_size // max(heads, 1))
        self._pair = 2 * width * config.num_hidden_layers

    def count(self, rows: Rows) -> float:
        prompts = {prefix: len(prompt) for prefix, prompt in zip(rows.prefixes, rows.prompts, strict=True)}
        spans = [(0, length) for length in prompts.values()]
        spans += [
            (prompts[prefix], len(response)) for prefix, response in zip(rows.prefixes, rows.responses, strict=True)
        ]
        tokens = sum(length for _, length in spans)
        pairs = sum(length * (before + (length + 1) / 2) for before, length in spans)
        return 6 * (tokens * self._body + int(rows.mask.sum()) * self._head + pairs * self._pair)


@cache
def peak_flop_rate(device: torch.device, dtype: torch.dtype) -> float:
    """The data sheet's rate for a GPU that is known, and otherwise the best of a few timed matrix products."""
    on_gpu = device.type == "cuda"
    if on_gpu and dtype == torch.bfloat16:
        for name, rate in _PEAK_RATES.items():
            if name in torch.cuda.get_device_name(device):
                return rate
    size = 4096 if on_gpu else 768
    matrix = torch.ones(size, size, device=device, dtype=dtype if on_gpu else torch.float32)
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)
