"""A prompt's episodes, with their rewards."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

import numpy as np
import torch

from hpo.agents import Trajectory
from hpo.data.dataset import Prompt


@dataclass(eq=False)
class Sample:
    """One episode. Once scored, it has `token_scores`, an `error`, or both if `reward_model.on_error` is a score."""

    uid: str
    prompt: Prompt
    trajectory: Trajectory
    token_scores: np.ndarray | None = None  # Lined up with `trajectory.response_ids`.
    extras: dict[str, Any] = field(default_factory=dict)
    error: str | None = None
    failed_part: str = "reward"  # Whether an error came from the reward or from the agent.
    # Columns of the batch that a filter has had computed already: a dictionary for each row that has a response.
    computed: list[dict[str, np.ndarray]] = field(default_factory=list)
    has_error_score: bool = False
    is_unscored: bool = False  # Whether the job has no reward for it. Its `token_scores` are then 0, and never shown.
    chat: Sequence[dict[str, Any]] = ()  # Its last turn's messages, in a job that writes them out.

    @property
    def score(self) -> float:
        assert self.token_scores is not None
        return float(self.token_scores.sum(dtype=np.float64))

    @property
    def is_dropped(self) -> bool:
        return self.error is not None and not self.has_error_score

    @property
    def shown_score(self) -> float | None:
        return None if self.is_dropped or self.is_unscored else self.score

    def leave_unscored(self) -> None:
        self.token_scores, self.is_unscored = np.zeros(len(self.trajectory.response_ids), np.float32), True

    def add_extras(self, extras: Mapping[str, Any]) -> None:
        """Add the extras as plain Python values. A name that the agent has already logged keeps its value."""
        for name, value in extras.items():
            if isinstance(value, np.generic | np.ndarray | torch.Tensor):
                value = value.tolist()
            if isinstance(value, int) and abs(value) > sys.float_info.max:
                value = str(Decimal(value))  # No mean can hold it. Unlike `str`, this takes any number of digits.
            if value is not None:
                self.extras.setdefault(name, value)

    def accept(self, token_scores: np.ndarray) -> None:
        if np.isfinite(token_scores).all():
            self.token_scores = token_scores
        else:
            self.error = f"The reward is {token_scores.sum()}, not a finite number."


@dataclass(eq=False)
class Group:
    uid: str
    samples: list[Sample]
    baseline: Sample | None = None  # ReMax's greedy episode, which is scored and never trained on.
    generated_at: float = 0.0

    @property
    def samples_and_baseline(self) -> list[Sample]:
        return [*self.samples, self.baseline] if self.baseline else self.samples

    everything = samples_and_baseline  # Its name in earlier releases.

    @property
    def usable(self) -> list[Sample]:
        """The samples that count in statistics and in the loss. If the group's baseline failed, there are none."""
        if self.baseline and self.baseline.is_dropped:
            return []
        return [sample for sample in self.samples if not sample.is_dropped]


def all_samples(groups: Iterable[Group]) -> list[Sample]:
    return [sample for group in groups for sample in group.samples_and_baseline]


def failed_parts(failed: Iterable[Sample]) -> str:
    return " or the ".join(sorted({sample.failed_part for sample in failed}))
