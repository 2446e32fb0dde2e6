"""Turning the experts that vLLM and SGLang report into those of `Generation.experts`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from hpo.attention.interface import language_model
from hpo.config.engines import why_no_experts
from hpo.engines.engine import EngineSetup
from hpo.errors import ConfigError, EngineError
from hpo.models.routing import routers_of
from hpo.parallel.sharding import layers_of


@dataclass(frozen=True)
class RoutingLayout:
    """Where a model has experts. The engines report every layer, with zeros for a dense one."""

    has_experts: tuple[bool, ...]  # By layer.
    per_token: int
    dtype: str

    def of_no_tokens(self) -> np.ndarray:
        return np.zeros((0, sum(self.has_experts), self.per_token), self.dtype)

    def read(self, reported: np.ndarray | None, tokens: int) -> np.ndarray:
        """Return the experts of the first `tokens` tokens. After a stop string, the engine has reported some more."""
        per_token = len(self.has_experts) * self.per_token
        if reported is None or reported.size % per_token or reported.size < tokens * per_token:
            found = 0 if reported is None else reported.size
            raise EngineError(f"The engine reported {found} experts for {tokens} tokens that have {per_token} each.")
        experts = reported.reshape(-1, len(self.has_experts), self.per_token)[:tokens, list(self.has_experts)]
        if self.per_token > 1 and not experts.any(axis=(0, 2)).all():  # No token goes to the same expert twice.
            raise EngineError("The engine's kernel for the experts did not record which ones it chose.")
        return experts.astype(self.dtype)


def cannot_report(reason: str) -> ConfigError:
    return ConfigError(
        f"Router replay R3 needs the experts that the engine chose. {reason} "
        "actor_rollout_ref.actor.router_replay.mode=R2 works with any engine."
    )


def routing_layout(setup: EngineSetup, skeleton: Any) -> RoutingLayout | None:
    """Return the layout of the experts that the engine must report, or None if the run needs none."""
    if not setup.config.engine_reports_experts:
        return None
    routers, config = routers_of(skeleton), skeleton.config.get_text_config()
    if reason := _why_not_reported(setup, config):
        raise cannot_report(reason)
    per_token = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None)
    if not per_token:
        raise cannot_report("The model's config does not say how many experts a token goes to.")
    layers = layers_of(language_model(skeleton))
    has_experts = tuple(any(hasattr(part, "experts") for part in layer.modules()) for layer in layers)
    return RoutingLayout(has_experts, per_token, str(routers.dtype).removeprefix("torch."))


def _why_not_reported(setup: EngineSetup, config: Any) -> str | None:
    rollout, engine = setup.config.actor_rollout_ref.rollout, setup.layout.engine
    if reason := why_no_experts(engine, rollout, setup.layout.device):
        return reason
    if engine == "sglang" and not hasattr(config, "num_experts_per_tok"):
        return "SGLang reports them only for a model whose config has num_experts_per_tok."
    return None
