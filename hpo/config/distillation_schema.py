"""The keys of on-policy distillation."""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import Any

from hpo.config.keys import Section, key, section
from hpo.config.worker_schema import LogProbBatching, RoleConfig
from hpo.errors import did_you_mean

TOP_K_LOSS, LONE_TEACHER = "forward_kl_topk", "teacher_model"
TEACHERS_KEY, LOSS_KEY = "distillation.teacher_models", "distillation.distillation_loss"
_LOSS_MODES = ("k1", "kl", "abs", "k2", "mse", "k3", "low_var_kl", TOP_K_LOSS)


@dataclass
class DistillationLossConfig(Section):
    loss_mode: str = key("k3", "A token's distance from the teacher", choices=_LOSS_MODES)
    topk: int = key(32, "The teacher's likeliest tokens that forward_kl_topk sums over", at_least=1)
    use_task_rewards: bool = key(True, "Add this loss to the actor's usual one. False trains on it alone")
    distillation_loss_coef: float = key(1.0, "Its weight beside the usual loss", at_least=0)
    loss_max_clamp: float | None = key(None, "Clip a token's loss to within this of 0", above=0)
    log_prob_min_clamp: float | None = key(None, "A floor on both models' log-probs in forward_kl_topk", at_most=0)
    use_policy_gradient: bool = key(False, "Use minus a token's loss as its advantage in PPO's loss")
    policy_loss_mode: str = key("vanilla", "That loss", choices=("vanilla",))
    clip_ratio: float = key(0.2, "Its clip, on each side that is null", at_least=0)
    clip_ratio_low: float | None = key(None, "Its ratio is clipped at 1 minus this", at_least=0)
    clip_ratio_high: float | None = key(None, "Its ratio is clipped at 1 plus this", at_least=0)

    @property
    def uses_top_k(self) -> bool:
        return self.loss_mode == TOP_K_LOSS


@dataclass(frozen=True)
class Teacher:
    """One entry of `teacher_models`."""

    model_path: str | None = None
    key: str | int | None = None  # The value of the column `teacher_key` in the rows that it teaches.
    trust_remote_code: bool = False
    override_config: dict[str, Any] = field(default_factory=dict)
    # These two size verl's inference engines. Here a teacher runs in workers, so the plan lists them as unused.
    num_replicas: int = 0
    inference: dict[str, Any] = field(default_factory=dict)


@dataclass
class DistillationConfig(RoleConfig, LogProbBatching):
    enabled: bool = key(False, "Train the actor towards a teacher's log-probs, on the actor's own samples")
    teacher_models: dict[str, Any] = key(
        {}, "NAME.model_path for each teacher, and NAME.key if there are several. A lone one's NAME is teacher_model"
    )
    teacher_key: str = key("data_source", "With several teachers, the column whose value is a row's teacher's key")
    distillation_loss: DistillationLossConfig = section(DistillationLossConfig)
    nnodes: int = key(0, "Machines for the teachers alone. With 0, they take turns with the actor", at_least=0)
    n_gpus_per_node: int = key(8, "The teachers' workers on each of those", at_least=0)

    @property
    def enable_resource_pool(self) -> bool:
        return self.nnodes > 0

    @property
    def teachers(self) -> dict[str, Teacher]:
        """The teachers by name. verl's files keep an entry for a lone teacher beside the others, without a model."""
        found = {str(name): Teacher(**_given(entry)) for name, entry in self.teacher_models.items()}
        return {name: each for name, each in found.items() if each.model_path or name != LONE_TEACHER}

    def problems(self) -> Iterator[str]:
        malformed = [problem for name, entry in self.teacher_models.items() for problem in _entry_problems(name, entry)]
        yield from malformed
        if malformed or not self.enabled:
            return
        teachers, loss = self.teachers, self.distillation_loss
        if not teachers:
            yield f"distillation.enabled=true needs {TEACHERS_KEY}.{LONE_TEACHER}.model_path."
        keys = [str(each.key) for each in teachers.values()]
        for name, teacher in teachers.items():
            if not teacher.model_path:
                yield f"{TEACHERS_KEY}.{name}.model_path is not set."
            if len(teachers) > 1 and (teacher.key is None or keys.count(str(teacher.key)) > 1):
                yield f"{TEACHERS_KEY}.{name}.key must be a value of {self.teacher_key} that no other teacher has."
        if loss.loss_mode in ("k1", "kl") and not loss.use_policy_gradient:
            yield (
                f"{LOSS_KEY}.loss_mode={loss.loss_mode} needs use_policy_gradient=true, since its own gradient does "
                "not depend on the teacher."
            )
        if self.nnodes and not self.n_gpus_per_node:
            yield f"distillation.nnodes={self.nnodes} needs distillation.n_gpus_per_node."


def _given(entry: Any) -> dict[str, Any]:
    return {name: value for name, value in (entry or {}).items() if value is not None and name != "_target_"}


def _entry_problems(name: str, entry: Any) -> Iterator[str]:
    if not isinstance(entry, dict | None):
        yield f"{TEACHERS_KEY}.{name} is a group of keys. Write {TEACHERS_KEY}.{name}.model_path=..."
        return
    kinds: dict[str, Any] = {each.name: getattr(each.type, "__origin__", each.type) for each in fields(Teacher)}
    for setting, value in _given(entry).items():
        if setting not in kinds:
            yield f"Unknown key {TEACHERS_KEY}.{name}.{setting}.{did_you_mean(setting, kinds)}"
        elif not isinstance(value, kinds[setting]):
            yield f"{TEACHERS_KEY}.{name}.{setting}={value!r} has the wrong type."
