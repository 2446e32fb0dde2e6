"""Engines: token ids in, token ids out."""

from hpo.workers.rollout.engine import (
    Engine,
    EngineSetup,
    Generation,
    GenerationRequest,
    SamplingParams,
    StopReason,
    get_engine_cls,
    register_engine,
)
from hpo.workers.rollout.external import ExternalEngine
from hpo.workers.rollout.torch_engine import TorchEngine

__all__ = [
    "Engine",
    "EngineSetup",
    "ExternalEngine",
    "Generation",
    "GenerationRequest",
    "SamplingParams",
    "StopReason",
    "TorchEngine",
    "get_engine_cls",
    "register_engine",
]
