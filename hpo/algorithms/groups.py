"""Statistics of the scores that share a prompt.

They are computed in float64, because in float32 a group of equal rewards gives rounding noise divided by noise.
"""

from collections.abc import Hashable, Iterable

import torch
from torch import Tensor


def group_numbers(index: Iterable[Hashable], device: torch.device) -> Tensor:
    numbers: dict[Hashable, int] = {}
    names = index.tolist() if isinstance(index, Tensor) else index
    return torch.tensor([numbers.setdefault(name, len(numbers)) for name in names], device=device)


class Groups:
    """Reductions over each group of rows that share a prompt. Every row gets its group's result."""

    def __init__(self, index: Iterable[Hashable], rewards: Tensor) -> None:
        self.number = group_numbers(index, rewards.device)
        self.scores = rewards.double().sum(-1)
        self.size = self.reduce(torch.ones_like(self.scores))

    def reduce(self, values: Tensor, how: str = "sum") -> Tensor:
        return torch.zeros_like(values).scatter_reduce(0, self.number, values, how, include_self=False)[self.number]

    def centred_scores(self, weights: Tensor | None = None) -> Tensor:
        """Return each score minus its group's mean. A group of one has no baseline, and keeps its score."""
        weights = torch.ones_like(self.scores) if weights is None else weights.double()
        # Subtract the group's best score first, so that equal scores become exact zeros before any rounding.
        shifted = self.scores - self.reduce(self.scores, "amax")
        mean = self.reduce(shifted * weights) / self.reduce(weights).clamp(min=1)
        return torch.where(self.size > 1, shifted - mean, self.scores)

    def std(self) -> Tensor:
        """Return the unbiased standard deviation of each row's group, or 1 for a group of one."""
        return torch.where(self.size > 1, (self.reduce(self.centred_scores().square()) / (self.size - 1)).sqrt(), 1)
