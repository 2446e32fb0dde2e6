"""A learned reward model: a classifier that gives a whole text one score."""

import torch

from hpo.batch.batch import Batch
from hpo.config.schema import Config
from hpo.models.sliced_loading import SlicedLoader
from hpo.models.token_models import ScoreModel
from hpo.plan.layout import Layout
from hpo.protocol import DataProto
from hpo.single_controller.base.decorator import Dispatch, register
from hpo.workers.model_worker import ModelWorker


class RewardModelWorker(ModelWorker):
    reads_images = False

    def __init__(self, config: Config, layout: Layout, marks_response: bool) -> None:
        self._marks_response = marks_response
        super().__init__(config, layout, "reward model", config.reward_model.fsdp_config)

    def _build(self, load: SlicedLoader, stored: torch.dtype, computed: torch.dtype) -> ScoreModel:
        model = load(self.config.reward_model.model, stored, "score")
        return ScoreModel(model, computed, self._marks_response).requires_grad_(False)

    @register(Dispatch.DP_COMPUTE)
    def compute_rm_score(self, data: DataProto) -> DataProto:
        return self._infer(data, lambda rows: {Batch.rm_scores: self.module(rows)})
