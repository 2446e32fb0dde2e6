"""A frozen model that the actor learns to imitate."""

from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from hpo.batch.batch import Batch
from hpo.errors import HpoError
from hpo.models.loading import load_model_config
from hpo.models.token_models import HeadQuery, Rows
from hpo.protocol import DataProto
from hpo.single_controller.base.decorator import Dispatch, register
from hpo.workers.reference import ReferenceWorker


class TeacherWorker(ReferenceWorker):
    @register(Dispatch.DP_COMPUTE)
    def compute_teacher_log_probs(self, data: DataProto) -> DataProto:
        """Return the log-probs of the sampled tokens, or of the top k. They are always at temperature 1."""
        responses = data.non_tensor_batch.get(Batch.response_ids, ())
        if (largest := max((ids.max() for ids in responses), default=0)) >= self._shared_ids:
            raise HpoError(f"The student sampled the unused id {largest}, which the {self._role} does not have.")
        return self._infer(data, lambda rows: self._forward(replace(rows, temperatures=())))

    def _forward(self, rows: Rows) -> dict[str, Tensor]:
        if not self.config.distillation.distillation_loss.uses_top_k:
            return {Batch.distillation_log_probs: self.module(rows, 1.0)[0]}
        log_probs, ids = self.module(rows, 1.0, HeadQuery(summarise=self._top_k))[2].chunk(2, dim=-1)
        return {Batch.distillation_top_ids: ids.int(), Batch.distillation_top_log_probs: log_probs}

    def _top_k(self, log_softmax: Tensor) -> Tensor:
        k = min(self.config.distillation.distillation_loss.topk, self._shared_ids)
        top = log_softmax[:, : self._shared_ids].topk(k)
        return torch.cat([top.values, top.indices.to(top.values.dtype)], dim=-1)  # float32 is exact up to 16 million.

    @cached_property
    def _shared_ids(self) -> int:
        """The number of ids that both heads have. Models with one tokenizer may pad their heads differently."""
        student = load_model_config(self.config.actor_rollout_ref.model)
        return min(each.get_text_config().vocab_size for each in (student, self.module.model.config))
