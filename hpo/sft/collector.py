"""Each step's episodes in SFT, which are read where RL would play them."""

import math
from functools import cached_property
from typing import Any

from hpo.batch.groups import Group
from hpo.collect.collector import Collected
from hpo.data.sampler import PromptSampler
from hpo.runtime.stopping import StopRequest
from hpo.sft.dataset import ChatDataset


class ChatCollector:
    def __init__(self, dataset: ChatDataset, sampler: PromptSampler, batch_size: int, stop: StopRequest) -> None:
        self._dataset, self._sampler, self._batch_size, self._stop = dataset, sampler, batch_size, stop
        self._tokens = 0  # In all the rows so far.

    def collect(self, later_steps: float = math.inf) -> Collected | None:
        self._stop.check()
        draws = [draw for _ in range(self._batch_size) if (draw := self._sampler.draw())]
        if len(draws) < self._batch_size:
            return None
        samples = self._dataset.samples([draw.row for draw in draws], (f"train-{draw.number}" for draw in draws))
        step = Collected([Group(sample.uid, [sample]) for sample in samples], epoch=draws[-1].epoch)
        self._tokens += _tokens(step)
        return step

    def metrics(self, step: Collected) -> dict[str, float]:
        return {
            "training/epoch": step.epoch,
            "train/global_tokens": _tokens(step),
            "train/total_tokens(B)": self._tokens / 1e9,
        }

    @cached_property
    def data_checksum(self) -> int:
        return self._dataset.checksum()

    def state_dict(self) -> dict[str, Any]:
        return {"sampler": self._sampler.state_dict(), "in_flight": [], "tokens": self._tokens}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._sampler.load_state_dict(state["sampler"])
        self._tokens = state.get("tokens", 0)


def _tokens(step: Collected) -> int:
    return sum(len(row) for group in step.groups for row in group.samples[0].trajectory.rows)
