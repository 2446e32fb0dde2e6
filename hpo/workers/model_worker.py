"""What the actor, the reference and the critic share: a model, and running it over planned micro-batches."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hpo.algorithms.aggregation import LossTotals
from hpo.config.layout import Layout
from hpo.config.schema import Config
from hpo.config.worker_schema import DTYPES, FSDPConfig, ModelConfig
from hpo.models.loading import is_packed, load_model
from hpo.models.token_models import Rows, TokenModel
from hpo.protocol import DataProto, pad_rows, unpad_rows
from hpo.single_controller.base import Worker
from hpo.single_controller.base.decorator import Dispatch, register


@dataclass(frozen=True)
class MicroBatch:
    places: list[int]  # Of its rows, in the batch that the worker was given.
    data: DataProto
    rows: Rows

    def padded(self, column: str) -> Tensor:
        return pad_rows(self.data.non_tensor_batch[column]).to(self.rows.mask.device)

    def totals(self) -> LossTotals:
        episode_tokens = torch.as_tensor(self.data.non_tensor_batch["episode_tokens"], device=self.rows.mask.device)
        return LossTotals(**self.data.meta_info["totals"], sequence_tokens=episode_tokens)


class TokenColumns:
    """Gathers each micro-batch's padded results into ragged columns, in the order of the batch."""

    def __init__(self, data: DataProto) -> None:
        self._size = len(data)
        self.columns: dict[str, np.ndarray] = {}

    def add(self, micro: MicroBatch, results: dict[str, Tensor]) -> None:
        for name, values in results.items():
            column = self.columns.setdefault(name, np.empty(self._size, dtype=object))
            column[micro.places] = unpad_rows(values, map(len, micro.rows.responses))


class ModelWorker(Worker):
    """Its methods take ragged rows, with the controller's plan in `meta_info["micro_batches"]`."""

    module: TokenModel

    def __init__(self, config: Config, layout: Layout) -> None:
        self.config = config
        self.layout = layout
        self.device = (
            torch.device("cuda", torch.cuda.current_device()) if layout.device == "cuda" else torch.device("cpu")
        )

    @register(Dispatch.ONE_TO_ALL)
    def packs_rows(self) -> bool:
        return is_packed(self.module.model)

    def _load(self, model: ModelConfig, precision: FSDPConfig, with_head: bool = True) -> tuple[Any, torch.dtype]:
        """The model, and the type to compute in."""
        stored = getattr(torch, DTYPES[precision.model_dtype])
        return load_model(model, stored, self.device, with_head), getattr(torch, self.layout.compute_dtype(precision))

    def _micro_batches(self, data: DataProto) -> Iterator[MicroBatch]:
        for places in data.meta_info["micro_batches"]:
            part = data[places]
            columns = part.non_tensor_batch
            mask = pad_rows(columns["response_mask"]).to(self.device, torch.bool)
            rows = Rows(list(columns["prompt_ids"]), list(columns["response_ids"]), list(columns["prefix"]), mask)
            yield MicroBatch(places, part, rows)

    @torch.no_grad()
    def _infer(self, data: DataProto, forward: Callable[[Rows], dict[str, Tensor]]) -> DataProto:
        results = TokenColumns(data)
        for micro in self._micro_batches(data):
            results.add(micro, forward(micro.rows))
        return DataProto(non_tensor_batch=results.columns)
