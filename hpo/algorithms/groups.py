"""Statistics of the scores that share a prompt.

They are taken in float64, because float32 turns a group of equal rewards into noise divided by noise.
"""

from collections.abc import Hashable, Iterable

import torch
from torch import Tensor


class Groups:
    """Sums over the rows that share a prompt, given back for each row."""

    def __init__(self, index: Iterable[Hashable], rewards: Tensor) -> None:
        numbers: dict[Hashable, int] = {}
        names = index.tolist() if isinstance(index, Tensor) else index
        self.number = torch.tensor([numbers.setdefault(name, len(numbers)) for name in names], device=rewards.device)
        self.scores = rewards.double().sum(-1)
        self.size = self.reduce(torch.ones_like(self.scores))

    def reduce(self, values: Tensor, how: str = "sum") -> Tensor:
        return torch.zeros_like(values).scatter_reduce(0, self.number, values, how, include_self=False)[self.number]

    def centred_scores(self, weights: Tensor | None = None) -> Tensor:
        """Each score less its group's mean. A group of one has no baseline."""
        weights = torch.ones_like(self.scores) if weights is None else weights.double()
        # Measured from the group's best, equal scores are exact zeros before anything is rounded.
        shifted = self.scores - self.reduce(self.scores, "amax")
        mean = self.reduce(shifted * weights) / self.reduce(weights).clamp(min=1)
        return torch.where(self.size > 1, shifted - mean, self.scores)

    def std(self) -> Tensor:
        """The unbiased standard deviation, and 1 for a group of one."""
        return torch.where(self.size > 1, (self.reduce(self.centred_scores().square()) / (self.size - 1)).sqrt(), 1)
