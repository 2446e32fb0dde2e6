"""The built-in engine, which needs nothing but torch and transformers."""

from hpo.workers.rollout.torch_engine.engine import TorchEngine

__all__ = ["TorchEngine"]
