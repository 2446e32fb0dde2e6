"""What tests call in the child process: whole jobs, and a cluster for those of several workers."""

import gc
import os
from dataclasses import dataclass
from functools import cache
from unittest.mock import patch

import torch

from hpo.attention.kernel_choice import best_kernel
from tests.support.fake_cuda import attention, kernels
from tests.support.fake_cuda.process import until_exit

CLUSTER_GPUS = 6


@dataclass(frozen=True)
class GpuRun:
    metrics: list
    kernel_calls: dict  # Of the variable-length kernel, by ("forward" or "backward", type).
    products: dict  # Of matrices, by their type.
    peak_memory: int  # In bytes. Like `kernel_calls`, it leaves out Ray's workers.


def run_job(job, *overrides, name="run"):
    """Pass this to the `gpu` fixture, with a `runs.Job`."""
    if torch.cuda.is_available():
        best_kernel(torch.device("cuda", 0), torch.bfloat16)  # Its self-check would dwarf a tiny job.
    gc.collect()  # Earlier jobs' models are in reference cycles.
    attention.calls.clear()
    kernels.products.clear()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    metrics = job.run("trainer.device=cuda", *overrides, name=name)
    return GpuRun(metrics, dict(attention.calls), dict(kernels.products), torch.cuda.max_memory_allocated() - before)


@cache
def join_cluster():
    """Start a private Ray cluster of pretend H100s, which later jobs in this process use too."""
    from hpo.single_controller.ray.cluster import connected

    with patch.dict(os.environ, FAKE_CUDA_CARD="H100", FAKE_CUDA_COUNT=str(CLUSTER_GPUS)):
        until_exit.enter_context(connected(None, {"num_cpus": 2 * CLUSTER_GPUS}))


@cache
def gpu_pool(size):
    """Ray processes with a pretend GPU each, in which tests build workers with `colocate`."""
    from hpo.single_controller import Worker
    from hpo.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup

    join_cluster()
    return RayWorkerGroup(RayResourcePool([size], max_colocate_count=1), RayClassWithInitArgs(Worker))
