"""The experts of a batch's rows, for router replay: one routing for each distinct prefix, stored once."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from hpo.agents.trajectory import RowExperts
from hpo.attention.prefix_tree import shared_start
from hpo.batch.batch import Batch
from hpo.batch.groups import Sample
from hpo.protocol import object_column


@dataclass(eq=False)
class _Node:
    """A run of tokens that the same rows share."""

    ids: np.ndarray
    experts: np.ndarray
    parent: "_Node | None" = None
    children: dict[int, "_Node"] = field(default_factory=dict)
    may_have_gaps: bool = True

    def split(self, length: int) -> "_Node":
        """Move the first tokens to a new parent, and return it. Rows that end at this node still do."""
        assert self.parent is not None
        head = _Node(self.ids[:length], self.experts[:length], self.parent, may_have_gaps=self.may_have_gaps)
        self.parent.children[int(self.ids[0])] = head
        self.ids, self.experts, self.parent = self.ids[length:], self.experts[length:], head
        head.children[int(self.ids[0])] = self
        return head

    def has_gaps(self) -> bool:
        self.may_have_gaps = self.may_have_gaps and bool(self.experts.min() < 0)
        return self.may_have_gaps

    def path(self) -> RowExperts:
        node, pieces = self, []
        while node.parent is not None:
            pieces.append(node.experts)
            node = node.parent
        return tuple(reversed(pieces))


def shared_experts(
    prompts: Sequence[np.ndarray], responses: Sequence[np.ndarray], experts: Sequence[RowExperts]
) -> list[RowExperts]:
    """Give each token the experts of the first row that has the same tokens up to it, and knows its experts.

    A pass computes a shared token once if its rows meet in a micro-batch, and otherwise once for each. Only if the rows
    agree is the gradient the same either way. Rows hold the same arrays for what they share, so it is pickled once.
    """
    example = next((pieces[0] for pieces in experts if pieces), None)
    if example is None:
        return list(experts)
    root, ends = _Node(np.empty(0), example[:0]), []
    for prompt, response, pieces in zip(prompts, responses, experts, strict=True):
        ids, node, start = np.concatenate([prompt, response])[:-1], root, 0
        while start < len(ids):
            child = node.children.get(int(ids[start]))
            if child is None:
                child = _Node(ids[start:].copy(), _span(pieces, start, len(ids), example), node)
                node.children[int(ids[start])] = child
            else:
                if (common := shared_start(child.ids, ids[start:])) < len(child.ids):
                    child = child.split(common)
                if child.has_gaps():
                    own = _span(pieces, start, start + common, example)
                    child.experts = np.where(child.experts[..., :1] < 0, own, child.experts)
            node, start = child, start + len(child.ids)
        ends.append(node)
    return [node.path() for node in ends]


def _span(pieces: RowExperts, start: int, stop: int, example: np.ndarray) -> np.ndarray:
    """Return the experts of these tokens, with -1 past the pieces' end, in an array that keeps no others alive."""
    parts, offset = [], 0
    for piece in pieces:
        if (offset, offset + len(piece)) == (start, stop):
            return piece
        parts.append(piece[max(start - offset, 0) : max(stop - offset, 0)])
        offset += len(piece)
    unknown = np.full((max(stop - max(offset, start), 0), *example.shape[1:]), -1, example.dtype)
    return np.concatenate([*parts, unknown])


def share_in_batch(batch: Batch) -> None:
    """Make the batch's rows agree on their experts, if it has any."""
    if batch.has(Batch.experts):
        rows = (list(column) for column in (batch.prompt_ids, batch.response_ids, batch.experts))
        batch.experts = object_column(shared_experts(*rows))


def share_in_group(samples: Sequence[Sample]) -> None:
    """Make these episodes' rows agree on their experts, so that a group that waits holds its prompt's only once."""
    rows = [row for sample in samples for row in sample.trajectory.rows if row.experts]
    prompts, responses = [row.prompt_ids for row in rows], [row.response_ids for row in rows]
    for row, experts in zip(rows, shared_experts(prompts, responses, [row.experts for row in rows]), strict=True):
        row.experts = experts
