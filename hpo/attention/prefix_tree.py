"""The prefix tree of a batch: which leading tokens its rows have in common. It is a pure function of their ids."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

# The tokens on a side branch need one more attention call, whose result must be merged with their others. So a run is
# shared only if that saves at least this many tokens for each token on its side branches.
_LEAST_SAVING = 1 / 64


@dataclass(eq=False)
class Node:
    """A run of tokens that all the rows through it have. Each row ends in a leaf, whose run may be empty."""

    depth: int  # The number of tokens from the start of a row to the end of this run.
    places: range = range(0)  # The rows through it, as places in the tree's order.
    children: list["Node"] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class PrefixTree:
    """Rows in depth-first order, each with the number of leading tokens that it shares with the row before it.

    - `rows` holds each row's number once, and `shared[0]` is 0.
    - A row's first `shared` tokens equal those of the row before it.
    - Any two rows share as many tokens as the least `shared` between them.
    """

    rows: np.ndarray
    lengths: np.ndarray
    shared: np.ndarray

    @classmethod
    def of(
        cls, prompts: Sequence[np.ndarray], responses: Sequence[np.ndarray], labels: Sequence[Hashable] | None = None
    ) -> "PrefixTree":
        """Return the tree of these rows. If they have `labels`, only rows with equal ones share tokens."""
        numbers: dict[Hashable, int] = {}
        groups = [0] * len(prompts) if labels is None else [numbers.setdefault(each, len(numbers)) for each in labels]
        has_images = any(len(ids) and np.min(ids) < 0 for ids in (*prompts, *responses))
        dtype = np.int64 if has_images else np.int32  # The id of an image token holds a hash of its picture.
        rows_ids = zip(prompts, responses, strict=True)
        texts = [np.concatenate(row, dtype=dtype, casting="unsafe").tobytes() for row in rows_ids]
        # Sorting by bytes is fast. It is not the order of the ids, but it too puts rows with a common prefix together.
        rows = sorted(range(len(texts)), key=lambda row: (groups[row], texts[row]))
        tokens = [np.frombuffer(texts[row], dtype=dtype) for row in rows]
        shared = np.zeros(len(rows), dtype=np.int64)
        for place in range(1, len(rows)):
            if groups[rows[place - 1]] == groups[rows[place]]:
                shared[place] = shared_start(tokens[place - 1], tokens[place])
        return cls(np.array(rows, dtype=np.int64), np.array([*map(len, tokens)], dtype=np.int64), shared)._pruned()

    @classmethod
    def unshared(cls, lengths: Sequence[int]) -> "PrefixTree":
        """Return the tree in which every row has all its tokens to itself."""
        return cls(np.arange(len(lengths)), np.array(lengths, dtype=np.int64), np.zeros(len(lengths), dtype=np.int64))

    @property
    def tokens(self) -> int:
        """The number of tokens that a pass over the tree computes."""
        return int((self.lengths - self.shared).sum())

    def subtree(self, places: Sequence[int]) -> "PrefixTree":
        """Return the tree of the rows at these places. It repeats their path from the root."""
        kept = np.sort(np.array(places, dtype=np.int64))
        shared = np.zeros_like(kept)
        if len(kept) > 1:
            shared[1:] = np.minimum.reduceat(self.shared[: kept[-1] + 1], kept[:-1] + 1)
        return PrefixTree(self.rows[kept], self.lengths[kept], shared)

    def renumbered(self) -> "PrefixTree":
        """Return the same tree with its rows numbered from 0, in the order of their present numbers."""
        return replace(self, rows=self.rows.argsort().argsort())

    def nodes(self) -> list[Node]:
        """Return every node after its children. The last is the root, which has no tokens."""
        closed, path = [], [Node(0, range(len(self.rows)))]
        shared_with_next = [*self.shared[1:].tolist(), 0]
        for place, (length, depth) in enumerate(zip(self.lengths.tolist(), shared_with_next, strict=False)):
            node = Node(length, range(place, place + 1))
            while path[-1].depth > depth:
                closed.append(node)
                path[-1].children.append(node)
                node = path.pop()
                node.places = range(node.children[0].places.start, place + 1)
            if path[-1].depth < depth:
                path.append(Node(depth))
            closed.append(node)
            path[-1].children.append(node)
        return [*closed, path[0]]

    def _pruned(self) -> "PrefixTree":
        """Return the tree without the nodes that save too little. Their tokens move into each of their children."""
        shared, lengths = self.shared.copy(), self.lengths.tolist()
        total = np.cumsum(self.lengths - self.shared).tolist()
        start_of: dict[Node, int] = {}
        for node in reversed(self.nodes()):
            start = start_of.pop(node, 0)
            if not node.children:
                continue
            spans = [child.places for child in node.children]
            below = [lengths[span[0]] - node.depth + total[span[-1]] - total[span[0]] for span in spans]
            saved = (node.depth - start) * (len(spans) - 1)
            end = node.depth if saved >= _LEAST_SAVING * (sum(below) - max(below)) else start
            shared[[span[0] for span in spans[1:]]] = end
            start_of |= dict.fromkeys(node.children, end)
        return replace(self, shared=shared)


def shared_start(one: np.ndarray, other: np.ndarray) -> int:
    """Return the length of the two arrays' common prefix."""
    length = min(len(one), len(other))
    differs = one[:length] != other[:length]
    return int(differs.argmax()) if differs.any() else length
