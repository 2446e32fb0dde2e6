"""Hooks that run in each SGLang rank as custom weight loaders. The name of the single weight is their argument."""

import json
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch.distributed as dist
from safetensors.torch import load_file
from torch import Tensor


def load_shared_file(model: Any, named: list[tuple[str, Tensor]]) -> None:
    model.load_weights(list(load_file(named[0][0]).items()))


def run_on_model(model: Any, named: list[tuple[str, Tensor]]) -> None:
    """Call a function on the model, and write its result to a file, since a weight loader cannot return one."""
    function, _, folder = named[0][0].partition(" ")
    Path(folder, f"result-{dist.get_rank()}.json").write_text(json.dumps(resolve_name(function)(model)))


def forget_images(model: Any, named: list[tuple[str, Tensor]]) -> None:
    """Drop the tower's cached features, which outlive both an update and a flush of the prefix cache."""
    from sglang.srt.managers import mm_schedule

    if mm_schedule.embedding_cache is not None:
        mm_schedule.embedding_cache.clear()
