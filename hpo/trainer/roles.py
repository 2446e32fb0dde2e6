"""The controller's side of a worker group: it plans the mini-batches and micro-batches that the workers run."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

import numpy as np

from hpo.config.passes import Batching, Updates
from hpo.models.micro_batches import plan_micro_batches, prefix_numbers
from hpo.protocol import DataProto
from hpo.single_controller import WorkerGroup

_INPUT_COLUMNS = ("uid", "prompt_ids", "response_ids", "response_mask")
_LOSS_COLUMNS = ("episode_tokens", "advantages", "old_log_probs", "ref_log_prob", "values", "returns")


@dataclass
class Trained:
    """What a step's updates did."""

    metrics: dict[str, float] = field(default_factory=dict)
    outputs: list[DataProto] = field(default_factory=list)  # Of each mini-batch's rows that ran, in the first epoch.
    tokens: int = 0
    flops: float = 0.0


class Role:
    def __init__(self, workers: WorkerGroup, response_length: int) -> None:
        self.workers = workers
        self._response_length = response_length
        self._packs_rows = all(workers.packs_rows())

    def infer(self, method: str, batch: DataProto, batching: Batching) -> DataProto:
        """The columns that a worker method computes without gradients."""
        return self._call(method, batch.select(non_tensor_batch_keys=_INPUT_COLUMNS), batching)

    def train(self, batch: DataProto, updates: Updates, lr: float, runs: np.ndarray | None = None) -> Trained:
        """An optimiser step for each mini-batch of each epoch. Rows that `runs` leaves out count in the totals."""
        runs = np.ones(len(batch), dtype=bool) if runs is None else runs
        groups = {uid: number for number, uid in enumerate(dict.fromkeys(batch.non_tensor_batch["uid"]))}
        mini_batch_of = np.array([groups[uid] // updates.mini_batch_prompts for uid in batch.non_tensor_batch["uid"]])
        trained, history = Trained(), defaultdict[str, list[float]](list)
        for epoch in range(updates.epochs):
            for number in range(mini_batch_of.max() + 1):
                members = mini_batch_of == number
                data = batch[members & runs].select(non_tensor_batch_keys=_INPUT_COLUMNS + _LOSS_COLUMNS)
                data.meta_info |= {"totals": self._totals(batch[members]), "lr": lr}
                result = self._call("update", data, updates.batching)
                for name, value in result.meta_info["metrics"].items():
                    history[name].append(value)
                trained.tokens += result.meta_info["tokens"]
                trained.flops += result.meta_info["flops"]
                if epoch == 0 and len(result):
                    trained.outputs.append(result.select(meta_info_keys=()))
        for name, values in history.items():
            trained.metrics[name] = sum(values) if name.endswith("/skipped_updates") else fmean(values)
        return trained

    def _totals(self, mini_batch: DataProto) -> dict[str, Any]:
        columns = mini_batch.non_tensor_batch
        tokens = dict(zip(columns["episode"], columns["episode_tokens"].tolist(), strict=True)).values()
        return {"tokens": sum(tokens), "sequences": sum(map(bool, tokens)), "response_length": self._response_length}

    def _call(self, method: str, data: DataProto, batching: Batching) -> DataProto:
        batching = replace(batching, share_prefix=batching.share_prefix and self._packs_rows)
        prompts, responses = data.non_tensor_batch["prompt_ids"], data.non_tensor_batch["response_ids"]
        prefixes = prefix_numbers(data.non_tensor_batch["uid"], prompts) if batching.share_prefix else range(len(data))
        data.non_tensor_batch["prefix"] = np.array(prefixes, dtype=np.int64)
        data.meta_info["micro_batches"] = plan_micro_batches(
            prefixes, [*map(len, prompts)], [*map(len, responses)], batching
        )
        (result,) = getattr(self.workers, method)([data])
        return result
