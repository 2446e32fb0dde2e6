"""Warning when the engine samples from another distribution than the trainer trains."""

import logging

import torch

from hpo.config.schema import Config
from hpo.engines.engine import engine_dtype
from hpo.plan.layout import Layout
from hpo.tracking.logger import Metrics
from hpo.tracking.terminal import warn

logger = logging.getLogger(__name__)

_METRIC = "rollout/logprob_diff_mean"
_CAUSES = """
The updates are then off-policy. The likely causes:
  - The engine quantises its weights or its KV cache (see rollout.engine_kwargs), or rollout.dtype is not the actor's.
  - It reads the model's config in another way, as with RoPE scaling or a sliding window. Try rollout.name=torch.
  - Its weights or its prefix cache are stale. Then the gap is small at step 1 and grows.
  - In a mixture of experts, rounding sends tokens to other experts.
actor_rollout_ref.rollout.logprob_diff_warning sets the threshold."""


def mismatch_threshold(config: Config, layout: Layout) -> float:
    """Return how far the engine's log-probs may be from the trainer's, on average."""
    roles = config.actor_rollout_ref
    exact = engine_dtype(config, layout) == torch.float32 and layout.compute_dtype(roles.actor.fsdp_config) == "float32"
    return roles.rollout.logprob_diff_warning or (1e-3 if exact else 0.05)


class MismatchAlarm:
    def __init__(self, config: Config, layout: Layout) -> None:
        self._threshold = mismatch_threshold(config, layout)
        self._causes, self._has_missed, self._has_engine = _CAUSES, False, config.kind != "sft"

    def check(self, step: int, metrics: Metrics) -> None:
        if "training/global_step" not in metrics or not self._has_engine:
            return
        if _METRIC not in metrics:
            if not self._has_missed:
                warn(
                    f"at step {step} the engine was not compared with the trainer, because no token had the version "
                    "of the current weights. An engine of your own must report the version that load_weights gave it."
                )
            self._has_missed = True
        elif not metrics[_METRIC] <= self._threshold:
            logger.warning(
                f"WARNING: at step {step} the engine and the trainer disagree: {_METRIC} is {metrics[_METRIC]:.3g}, "
                f"over {self._threshold:g}.{self._causes}"
            )
            self._causes = ""
