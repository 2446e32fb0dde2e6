"""The one table of roles: the models that a run may have, and what the plan and the trainer know about each."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from hpo.config.distillation_schema import LONE_TEACHER
from hpo.config.keys import value_at
from hpo.config.schema import Config
from hpo.config.worker_schema import ModelConfig, ModelSource
from hpo.families.model_config import local_json
from hpo.families.vision import vision_of
from hpo.registry import ROLES

_TEACHER = "distillation teacher"


@dataclass(frozen=True, kw_only=True)
class RoleSpec:
    """One role. The defaults describe a frozen language model that scores each batch's tokens."""

    name: str
    model: Callable[[Config], ModelSource]
    column: str | None = None  # The column that its pass adds to each batch, before the advantages are estimated.
    is_needed: Callable[[Config], bool] | None = None  # None means whenever the estimator or the loss reads `column`.
    key: str = "actor_rollout_ref.ref"  # The section with its precision, sharding, pool and micro-batch size.
    worker: str = "hpo.workers.reference:ReferenceWorker"  # Imported only when the role starts, since it needs torch.
    method: str = "compute_ref_log_prob"  # The worker's method for that pass.
    timing: str | None = None  # The pass's name under `timing_s/`. None is the role's name.
    is_trained: bool = False
    has_lm_head: bool = True
    in_validation: bool = False  # Whether a run that only validates has it too.
    is_served_by_actor: Callable[[Config], bool] = lambda config: False  # It then has no model or workers of its own.

    def settings(self, config: Config) -> Any:
        return value_at(config, self.key)

    def is_in_run(self, config: Config) -> bool:
        if not config.trains and not self.in_validation:
            return False
        return self.is_needed(config) if self.is_needed else self.column in config.declared_columns

    def trained_model(self, config: Config) -> ModelConfig | None:
        model = self.model(config)
        return model if self.is_trained and isinstance(model, ModelConfig) else None


def register_role(spec: RoleSpec) -> RoleSpec:
    return ROLES.register(spec.name)(spec)


ACTOR = register_role(
    RoleSpec(
        name="actor",
        model=lambda config: config.actor_rollout_ref.model,
        is_needed=lambda config: True,
        key="actor_rollout_ref.actor",
        worker="hpo.workers.actor:ActorWorker",
        method="compute_log_prob",
        is_trained=True,
        in_validation=True,
    )
)
REFERENCE = register_role(
    RoleSpec(
        name="reference",
        model=ACTOR.model,
        column="ref_log_prob",
        is_needed=lambda config: config.needs_reference,
        timing="ref",
        is_served_by_actor=lambda config: config.actor_rollout_ref.model.uses_lora,  # With its adapter off.
    )
)
CRITIC = register_role(
    RoleSpec(
        name="critic",
        model=lambda config: config.critic_model,
        column="values",
        is_needed=lambda config: config.needs_critic,
        key="critic",
        worker="hpo.workers.critic:CriticWorker",
        method="compute_values",
        timing="values",
        is_trained=True,
        has_lm_head=False,
    )
)
REWARD_MODEL = register_role(
    RoleSpec(
        name="reward model",
        model=lambda config: config.reward_model.model,
        is_needed=lambda config: config.reward_model.enable,
        key="reward_model",
        worker="hpo.workers.reward_model:RewardModelWorker",
        method="compute_rm_score",
        has_lm_head=False,
        in_validation=True,
    )
)


@cache
def teacher_role(name: str) -> RoleSpec:
    """Return the role of an entry in `distillation.teacher_models`. Its pass runs only on the rows that it teaches."""

    def model(config: Config) -> ModelConfig:
        own = config.distillation.teachers[name]
        source = ModelConfig(own.model_path, own.trust_remote_code, own.override_config)
        # A text model may teach the rows without images.
        if (stored := local_json(source, "config.json")) is None or vision_of(stored):
            source.vision = config.actor_rollout_ref.model.vision
        return source

    return RoleSpec(
        name=_TEACHER if name == LONE_TEACHER else f"{_TEACHER} {name}",
        model=model,
        is_needed=lambda config: config.distillation.enabled and config.kind == "rl",
        key="distillation",
        worker="hpo.workers.teacher:TeacherWorker",
        method="compute_teacher_log_probs",
        in_validation=True,
    )


def teacher_roles(config: Config) -> list[RoleSpec]:
    return [spec for spec in map(teacher_role, config.distillation.teachers) if spec.is_in_run(config)]


def role_spec(name: str) -> RoleSpec:
    if name.startswith(_TEACHER):
        return teacher_role(name.removeprefix(_TEACHER).removeprefix(" ") or LONE_TEACHER)
    return ROLES.get(name)


def model_of(config: Config, role: str) -> ModelSource:
    return role_spec(role).model(config)


def roles_of(config: Config) -> list[RoleSpec]:
    """Return the roles that this run has, in the order in which their passes run."""
    return [*(spec for spec in ROLES.parts.values() if spec.is_in_run(config)), *teacher_roles(config)]


def roles_with_models(config: Config) -> list[RoleSpec]:
    return [spec for spec in roles_of(config) if not spec.is_served_by_actor(config)]
