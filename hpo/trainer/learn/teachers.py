"""Distillation on the controller: which teacher a row has, and that teacher's pass over it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hpo.batch.batch import Batch
from hpo.batch.building import build_batch, teacher_column, teacher_number
from hpo.batch.groups import Group
from hpo.config.distillation_schema import TEACHERS_KEY
from hpo.config.schema import Config
from hpo.data.dataset import has_images
from hpo.data.readers import Record
from hpo.errors import ConfigError, DataError
from hpo.models.loading import load_tokenizer
from hpo.plan.passes import Passes
from hpo.plan.roles import teacher_roles
from hpo.tracking.logger import Metrics
from hpo.workers.role import Role


def check_teachers(config: Config, tokenizer: Any, training: Sequence[Record], validation: Sequence[Record]) -> None:
    """Raise unless each teacher has the student's tokens, and each training row has a teacher that can read it."""
    settings = config.distillation
    if not (models := [role.model(config) for role in teacher_roles(config)]):
        return
    ours = tokenizer.get_vocab()
    for name, model in zip(settings.teachers, models, strict=True):
        if differing := ours.items() ^ load_tokenizer(model).get_vocab().items():
            raise ConfigError(
                f"{TEACHERS_KEY}.{name}.model_path={model.path} has other tokens than the student: their tokenizers "
                f"differ in {len(dict(differing)):,}, such as {min(differing)[0]!r}. It must score the student's ids."
            )
    for record in training:
        if teacher_number(settings, record.fields) < 0:
            keys = ", ".join(str(each.key) for each in settings.teachers.values())
            raise DataError(
                f"{record.place}: its {settings.teacher_key} (distillation.teacher_key) is "
                f"{record.fields.get(settings.teacher_key)!r:.60}, and the teachers' keys are: {keys}."
            )
    for record in (each for each in (*training, *validation) if has_images([each], config.data)):
        if (number := teacher_number(settings, record.fields)) >= 0 and not models[number].get("vision"):
            raise DataError(f"{record.place}: it has images, which its teacher {models[number].path} does not take.")


@dataclass
class Teachers:
    config: Config
    passes: Passes
    student: Role
    roles: Mapping[str, Role]  # By name.

    def score(self, batch: Batch) -> None:
        """Add the columns that the distillation loss reads, each row's from its own teacher."""
        columns: dict[str, np.ndarray] = {}
        for number, spec in enumerate(teacher_roles(self.config)):
            if (taught := batch.distillation_teacher == number).any():
                computed = self.roles[spec.name].infer(spec.method, batch[taught], self.passes.of(spec.name))
                for name, values in computed.non_tensor_batch.items():
                    columns.setdefault(name, np.full(len(batch), None))[taught] = values
        for name, values in columns.items():
            batch.add(name, values)

    def validation_loss(self, groups: Sequence[Group]) -> Metrics:
        """Return the mean loss over the sampled tokens of the groups that have a teacher."""
        settings, total, tokens = self.config.distillation, 0.0, 0
        taught = [
            each for each in groups if each.usable and teacher_number(settings, each.samples[0].prompt.fields) >= 0
        ]
        for start in range(0, len(taught), size := self.config.data.train_batch_size):
            batch = build_batch(taught[start : start + size], (), teacher_column(settings))
            self.score(batch)
            batching, columns = self.passes.old_log_prob, Batch.teacher_columns(settings.distillation_loss.uses_top_k)
            batch.union(self.student.infer("compute_distillation_loss", batch, batching, columns))
            losses = batch.trained_values(Batch.distillation_loss)
            total, tokens = total + float(losses.sum(dtype=np.float64)), tokens + len(losses)
        return {"val-core/distillation/loss": total / tokens} if tokens else {}
