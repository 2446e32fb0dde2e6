"""What router replay adds to a step, and when it cannot work."""

from collections.abc import Iterator, Mapping
from typing import Any

from hpo.config.engines import why_no_experts
from hpo.config.schema import Config
from hpo.families.adapter import FAMILIES
from hpo.families.model_config import local_model_config
from hpo.plan.passes import Passes

MODE_KEY = "actor_rollout_ref.actor.router_replay.mode"


def records_experts(config: Config, passes: Passes) -> bool:
    """Return whether a pass before the updates notes the experts for them. A lone update would choose the same ones."""
    return config.actor_rollout_ref.actor.router_replay.mode == "R2" and passes.needs_old_log_probs


def describe_replay(config: Config, passes: Passes) -> Iterator[str]:
    if config.engine_reports_experts:
        yield "Router replay (R3): the actor's passes use the experts that the engine chose."
    elif records_experts(config, passes):
        yield "Router replay (R2): the updates use the experts that were chosen in the old log-probs' pass."
    elif config.actor_rollout_ref.actor.router_replay.mode == "R2":
        yield "Router replay (R2): a batch's one update gives the old log-probs too, so both have the same experts."


def replay_obstacles(config: Config, engine: str, device: str) -> Iterator[str]:
    """Yield why the experts cannot be replayed. The workers check a model that is not downloaded yet."""
    mode = config.actor_rollout_ref.actor.router_replay.mode
    model = None if mode == "disabled" else local_model_config(config.actor_rollout_ref.model)
    if model and not _may_have_experts(model):
        yield f"{MODE_KEY}={mode} needs a mixture of experts, and {config.actor_rollout_ref.model.path} is dense."
    if mode == "R3" and (reason := why_no_experts(engine, config.actor_rollout_ref.rollout, device)):
        yield f"{MODE_KEY}=R3 needs the experts that the engine chose. {reason} R2 works with any engine."


def _may_have_experts(model: Mapping[str, Any]) -> bool:
    adapter, layers = FAMILIES.find(model.get("model_type")), model.get("num_hidden_layers")
    # A plug-in's adapter need not state its experts, since they matter to it only for the memory estimate.
    if adapter and model["model_type"] in FAMILIES.built_in and isinstance(layers, int):
        try:
            return any(adapter(model).experts(layer).number for layer in range(layers))
        except (LookupError, TypeError):  # Loading the model reports a damaged config.
            return True
    return _mentions_experts(model)


def _mentions_experts(settings: Mapping[str, Any]) -> bool:
    return any(
        _mentions_experts(value) if isinstance(value, Mapping) else "expert" in name and bool(value)
        for name, value in settings.items()
    )
