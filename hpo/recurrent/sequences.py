"""Sequences that lie end to end, and the indices by which the delta rule's kernels find them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

_LONGEST_CHUNK = 64


@dataclass(frozen=True)
class Chunks:
    """Sequences cut into chunks of one size. All first chunks come first, then all second ones, and so on.

    Within each of those steps the sequences go from the longest to the shortest, so those that have ended drop off.
    """

    size: int
    per_step: list[int]  # How many sequences have a chunk in each step.
    places: Tensor  # [tokens]: each token's index in the chunks, laid end to end.
    longest_first: Tensor  # [sequences]: their numbers in the order of a step.
    ranks: Tensor  # [sequences]: where each one stands in that order.


class Sequences:
    """Build this once for a forward pass. It works out each index on first use, and keeps it for the other layers."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.lengths, self._device = np.asarray(lengths, dtype=np.int64), device
        if not len(self.lengths) or self.lengths.min() < 1:
            raise ValueError("The delta rule needs at least one sequence, and at least one token in each")

    @cached_property
    def host_offsets(self) -> Tensor:
        return torch.from_numpy(np.append(0, self.lengths.cumsum()))

    @cached_property
    def offsets(self) -> Tensor:
        return upload(self.host_offsets.numpy(), self._device)

    @cached_property
    def chunks(self) -> Chunks:
        lengths, size = self.lengths, _LONGEST_CHUNK
        # Smaller chunks take more steps, so they are chosen only where padding would add half to the work.
        while (-lengths % size).sum() > lengths.sum() // 2 + _LONGEST_CHUNK:
            size //= 2
        counts = -(-lengths // size)
        longest_first = np.argsort(-counts, kind="stable")
        ranks = longest_first.argsort()
        per_step = len(counts) - np.bincount(counts).cumsum()[:-1]
        positions = np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)
        chunk_numbers = (per_step.cumsum() - per_step)[positions // size] + np.repeat(ranks, lengths)
        indices = chunk_numbers * size + positions % size, longest_first, ranks
        return Chunks(size, per_step.tolist(), *(upload(index, self._device) for index in indices))


def upload(indices: np.ndarray | Sequence[int], device: torch.device) -> Tensor:
    """Put indices on the device without waiting for it, so that a layer may do so."""
    on_host = torch.from_numpy(np.asarray(indices, dtype=np.int64))
    return on_host if device.type == "cpu" else on_host.pin_memory().to(device, non_blocking=True)
