"""What the plan says of distillation."""

from collections.abc import Iterator

from hpo.config.schema import Config


def describe_distillation(config: Config) -> Iterator[str]:
    settings = config.distillation
    if not settings.enabled:
        return
    loss, teachers = settings.distillation_loss, settings.teachers
    for teacher in teachers.values():
        rows = f"the rows whose {settings.teacher_key} is {teacher.key}" if len(teachers) > 1 else "every row"
        yield f"Distil from {teacher.model_path} on {rows}."
    mode = f"{loss.loss_mode} of {loss.topk} tokens" if loss.uses_top_k else loss.loss_mode
    weight = f"times {loss.distillation_loss_coef:g}, beside the policy loss"
    if not config.learns_from_rewards:
        weight = f"alone, so rewards train nothing; learning rate {config.actor_rollout_ref.actor.optim.lr:g}"
    yield f"The distillation loss is {mode}{' as an advantage' * loss.use_policy_gradient}, {weight}."
