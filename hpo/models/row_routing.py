"""Router replay for a micro-batch: moving experts between its rows and the tokens of its forward passes."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from hpo.errors import HpoError
from hpo.models.routing import Routing, recording, routers_of
from hpo.parallel.process_groups import AllGather


@dataclass(frozen=True)
class PassTokens:
    """Where rows lie among the tokens of one forward pass, be they packed or padded."""

    places: Mapping[int, np.ndarray]  # By row, the index of each token of its prompt and response.
    length: int  # The number of tokens, with padding and fillers, over all the ranks that share the pass.
    device: torch.device
    group: dist.ProcessGroup | None = None  # Those ranks, if there are several.
    own: Tensor | None = None  # Then, the indices of this rank's tokens.

    def own_part(self, values: np.ndarray) -> Tensor:
        """Return this rank's part of an array with an entry for each token, on the device."""
        whole = torch.from_numpy(values).to(self.device)
        return whole if self.own is None else whole[self.own]

    def whole(self, part: Tensor) -> np.ndarray:
        """Undo `own_part`. All the ranks must call this together."""
        if self.own is None:
            return part.cpu().numpy()
        # NCCL has no 16-bit integers, so the values travel as bytes.
        values = AllGather.apply(part.view(torch.uint8), self.group).view(part.dtype).flatten(0, 1)
        return values[AllGather.apply(self.own, self.group).flatten().argsort()].cpu().numpy()


class RowRouting(ABC):
    """What happens at the routers during a micro-batch. A row's last token predicts nothing, so it has no experts."""

    @abstractmethod
    def during(self, model: Any, tokens: PassTokens) -> AbstractContextManager[None]:
        """Return the context of one forward pass."""


class RecordRows(RowRouting):
    def __init__(self) -> None:
        self.experts: dict[int, np.ndarray] = {}  # By row.

    @contextmanager
    def during(self, model: Any, tokens: PassTokens) -> Iterator[None]:
        with recording(model) as routing:
            yield
        chosen = tokens.whole(routing.experts())
        self.experts |= {row: chosen[places[:-1]] for row, places in tokens.places.items()}


class ReplayRows(RowRouting):
    def __init__(self, experts: Sequence[Sequence[np.ndarray]], trained: Sequence[np.ndarray]) -> None:
        """Take each row's experts, in pieces, and its mask of trained tokens. Rows must agree on what they share."""
        self._experts, self._trained = experts, trained
        self._overruled: list[Tensor] = []

    @contextmanager
    def during(self, model: Any, tokens: PassTokens) -> Iterator[None]:
        replayed = self._table(tokens)
        if (highest := replayed.max()) >= (count := routers_of(model).most_experts):
            raise HpoError(f"Router replay was given the expert {highest}, and the model's layers have {count}.")
        with Routing(model, tokens.own_part(replayed)).active() as routing:
            yield
        # A shared token counts once for each trained token that it predicts, as it would in separate rows.
        predictors = [
            places[-len(self._trained[row]) - 1 : -1][self._trained[row].astype(bool)]
            for row, places in tokens.places.items()
        ]
        uses = np.bincount(np.concatenate(predictors), minlength=tokens.length)
        overruled = (routing.overruled() * tokens.own_part(uses)).sum()
        if tokens.group is not None:
            dist.all_reduce(overruled, group=tokens.group)
        self._overruled.append(overruled)

    def _table(self, tokens: PassTokens) -> np.ndarray:
        """Return the experts of all the pass's tokens. Padding, fillers and rows' last tokens have -1."""
        example = next(piece for pieces in self._experts for piece in pieces)
        table = np.full((tokens.length, *example.shape[1:]), -1, example.dtype)
        is_written = np.zeros(tokens.length, np.bool_)
        for row, places in tokens.places.items():
            start = 0
            for piece in self._experts[row]:
                span = places[start : (start := start + len(piece))]
                if not is_written[span].all():
                    table[span], is_written[span] = piece, True
        return table

    def overruled_share(self) -> float:
        """Return the share of trained tokens that were predicted with other experts than their routers chose."""
        return int(torch.stack(self._overruled).sum()) / max(sum(map(np.count_nonzero, self._trained)), 1)
