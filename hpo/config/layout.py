"""Where a run computes: its device, its workers and their number formats."""

import ctypes
import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from hpo.config.schema import Config
from hpo.config.validation import EXTERNAL_ENGINE_NAMES, TORCH_ENGINE_NAMES
from hpo.config.worker_schema import DTYPES, FSDPConfig
from hpo.errors import ConfigError


@dataclass(frozen=True)
class Layout:
    device: str
    nodes: int
    workers_per_node: int
    launcher: str
    engine: str
    sequence_parallel_size: int

    @property
    def workers(self) -> int:
        return self.nodes * self.workers_per_node

    @property
    def data_parallel_size(self) -> int:
        return self.workers // self.sequence_parallel_size

    def compute_dtype(self, precision: FSDPConfig) -> str:
        if precision.dtype != "auto":
            return DTYPES[precision.dtype]
        return "bfloat16" if self.device == "cuda" else DTYPES[precision.model_dtype]

    def obstacles(self) -> Iterator[str]:
        """Why a job that is well formed cannot start here."""
        if self.device == "cuda" and not gpu_count():
            yield "trainer.device=cuda, but torch has no GPU here. Use trainer.device=cpu."
        if self.launcher == "ray":
            yield (
                f"This version runs one worker in the controller's process, and the job asks for {self.workers} "
                "on Ray. Set trainer.n_gpus_per_node=1 trainer.nnodes=1 trainer.launcher=auto."
            )
        if self.engine in EXTERNAL_ENGINE_NAMES:
            yield f"This version has no {self.engine} engine. Set actor_rollout_ref.rollout.name=torch."


def resolve_layout(config: Config) -> Layout:
    trainer, roles = config.trainer, config.actor_rollout_ref
    device = trainer.device if trainer.device != "auto" else "cuda" if gpu_count() else "cpu"
    per_node = trainer.n_gpus_per_node or (max(gpu_count(), 1) if device == "cuda" else 1)
    workers = trainer.nnodes * per_node
    if trainer.launcher == "inline" and workers > 1:
        raise ConfigError(f"trainer.launcher=inline runs one worker, and this job has {workers}.")
    shared_by = roles.actor.ulysses_sequence_parallel_size * roles.actor.ring_attention_size
    for name, size in {
        "actor_rollout_ref.actor.ulysses_sequence_parallel_size x ring_attention_size": shared_by,
        "actor_rollout_ref.ref.ulysses_sequence_parallel_size": roles.ref.ulysses_sequence_parallel_size,
        "critic.ulysses_sequence_parallel_size": config.critic.ulysses_sequence_parallel_size,
    }.items():
        if workers % size:
            raise ConfigError(f"{name} is {size}, which does not divide the number of workers, {workers}.")
    launcher = trainer.launcher if trainer.launcher != "auto" else "inline" if workers == 1 else "ray"
    engine = "torch" if roles.rollout.name in TORCH_ENGINE_NAMES else roles.rollout.name
    return Layout(device, trainer.nnodes, per_node, launcher, engine, shared_by)


@cache
def gpu_count() -> int:
    """The GPUs that torch will see, asked of the driver so that torch need not be imported."""
    torch = importlib.util.find_spec("torch")
    if torch is None or torch.origin is None or not any(Path(torch.origin).parent.glob("lib/libtorch_cuda.*")):
        return 0
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return 0 if failed else count.value
