"""Checking that weights reach a child process through CUDA IPC, which is how vLLM and SGLang get theirs."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing import reductions

from hpo.check.catalogue import IPC_ADVICE
from hpo.check.isolation import isolated
from hpo.check.results import Result, measured
from hpo.check.trial import Trial
from hpo.engines.external.checksums import checksum
from hpo.engines.external.cuda_ipc import shareable
from hpo.errors import WorkerError

_SECONDS = 120
# torch's allocator keeps small and large tensors in different kinds of segment.
_SHAPES = {"a vector": (1024,), "a matrix": (2048, 4096)}


def run(trial: Trial) -> Iterator[Result]:
    weights = {name: torch.randn(shape, device="cuda").bfloat16() for name, shape in _SHAPES.items()}
    shared = shareable(weights)
    torch.cuda.synchronize()
    handles = [reductions.reduce_tensor(weight) for weight in shared.values()]
    try:
        received = list(isolated(partial(_receive, handles), _SECONDS))
    except WorkerError as error:
        raise WorkerError(f"A child process could not read the weights. {error}") from error
    differing = sum(checksum(sent) != seen for sent, seen in zip(weights.values(), received, strict=True))
    text = f"{{}} of {len(weights)} weights differ in a child process that mapped them by CUDA IPC"
    yield measured("ipc", text, differing, 0, IPC_ADVICE)


def _receive(handles: list[tuple[Callable[..., Tensor], tuple[Any, ...]]]) -> Iterator[int]:
    return (checksum(rebuild(*arguments)) for rebuild, arguments in handles)
