"""Cutting a batch's prefix tree into micro-batches and dealing them to ranks, as a pure function of its lengths."""

import math
from bisect import bisect_left, insort
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from hpo.attention.prefix_tree import Node, PrefixTree
from hpo.parallel.flops import CostModel
from hpo.plan.passes import Batching

# A cut repeats the path above it, so a plan with more cuts must save at least this share of the time.
_WORTH_A_CUT = 0.05
_PRECISION = 0.01  # The search for the most even plan ends this close to it.
_MOST_PADDING = 0.25  # A row is padded by at most this share of the longest beside it,
_HARMLESS_PADDING = 32  # or by this many tokens.


def plan_trees(
    tree: PrefixTree, predicted: Sequence[int], batching: Batching, ranks: int, costs: CostModel
) -> list[list[PrefixTree]]:
    """Return the micro-batches of each data-parallel rank. `predicted` counts each row's tokens that reach the head.

    - Every row is in exactly one micro-batch.
    - A micro-batch is within the budget, counting shared tokens once and padding in full, unless it is a single row.
    - All ranks have the same number of micro-batches, since FSDP runs collectives in each. Some may be empty.
    - A subtree stays whole, unless it exceeds the budget or the ranks would otherwise wait for each other.
    """
    cutter = _Cutter(tree, predicted, batching, costs)
    cuts = [cutter.by_length] if batching.is_padded else [cutter.by_subtree, cutter.in_order]
    pieces = cuts[0](math.inf)
    for cut in cuts if ranks > 1 and pieces else ():
        count, total = math.ceil(len(pieces) / ranks) * ranks, sum(piece.cost for piece in pieces)
        to_beat = (1 - _WORTH_A_CUT) * _duration(pieces, ranks)
        if total / ranks <= to_beat:
            even = _most_even(cut, count, max(cutter.costliest_row, total / count), max(each.cost for each in pieces))
            pieces = even if even and _duration(even, ranks) <= to_beat else pieces
    # The ranks run one round at a time, so a round's micro-batches should cost alike.
    trees = [tree.subtree(piece.places) for piece in sorted(pieces, key=lambda piece: -piece.cost)]
    trees += [tree.subtree([])] * (-len(trees) % ranks)
    rounds = [trees[start : start + ranks][:: (-1) ** (start // ranks)] for start in range(0, len(trees), ranks)]
    return [[members[rank] for members in rounds] for rank in range(ranks)]


def tree_flops(tree: PrefixTree, predicted: Sequence[int], costs: CostModel) -> float:
    """Return the FLOPs of a training pass over the tree."""
    paths = zip(tree.rows.tolist(), tree.lengths.tolist(), tree.shared.tolist(), strict=True)
    return sum(costs.of_prompt(n) - costs.of_prompt(shared) + costs.head * predicted[row] for row, n, shared in paths)


class _Piece(NamedTuple):
    """Rows that run together, with their whole path from the root."""

    size: int  # In the unit of the budget: tokens or rows.
    cost: float
    places: Sequence[int]

    def joined(self, others: Sequence["_Piece"], path: "_Piece") -> "_Piece":
        """Return this piece together with others, each of which has `path` in common with it."""
        size, cost, places = self.size, self.cost, list(self.places)
        for other in others:
            size, cost = size + other.size - path.size, cost + other.cost - path.cost
            places += other.places
        return _Piece(size, cost, places)


class _Cutter:
    """Ways to cut the tree into few pieces, each within the budget and within a limit on its cost."""

    def __init__(self, tree: PrefixTree, predicted: Sequence[int], batching: Batching, costs: CostModel) -> None:
        self._tree, self._batching, self._costs = tree, batching, costs
        self._budget = batching.max_tokens or batching.max_rows or len(tree.rows)
        self._rows = [
            _Piece(length if batching.max_tokens else 1, costs.of_prompt(length) + costs.head * predicted[row], [place])
            for place, (row, length) in enumerate(zip(tree.rows.tolist(), tree.lengths.tolist(), strict=True))
        ]
        self.costliest_row = max((row.cost for row in self._rows), default=0)
        self._paths = [*map(self._path, tree.shared.tolist())]  # What each row has in common with the one before.
        *nodes, self._root = tree.nodes()
        self._subtrees: dict[Node, _Piece] = {}
        for node in nodes:
            parts, path = [self._subtrees[child] for child in node.children], self._path(node.depth)
            size = path.size + sum(part.size - path.size for part in parts)
            cost = path.cost + sum(part.cost - path.cost for part in parts)
            self._subtrees[node] = _Piece(size, cost, node.places) if parts else self._rows[node.places.start]

    def _path(self, depth: int) -> _Piece:
        return _Piece(depth if self._batching.max_tokens else 0, self._costs.of_prompt(depth), [])

    def by_subtree(self, limit: float) -> list[_Piece]:
        """Join pieces from the leaves upwards, so that rows with the most in common are the first to be together."""
        too_large = [self._root]
        for node in too_large:
            too_large += [
                each for each in node.children if each.children and not self._fits(self._subtrees[each], limit)
            ]
        below: dict[Node, list[_Piece]] = {}
        full: list[_Piece] = []  # Nothing can join a row that is over the budget.
        for node in reversed(too_large):
            parts = [part for child in node.children for part in below.pop(child, [self._subtrees[child]])]
            full += [part for part in parts if part.size > self._budget]
            below[node] = self._packed([part for part in parts if part.size <= self._budget], node, limit)
        return full + below[self._root]

    def _packed(self, pieces: list[_Piece], node: Node, limit: float) -> list[_Piece]:
        path = self._path(node.depth)
        room = self._budget - path.size
        # A piece takes up the larger of its shares of the two bounds, so that a bin exceeds neither.
        rate = room / max(limit - path.cost, 1e-9)
        loads = [max(piece.size - path.size, (piece.cost - path.cost) * rate) for piece in pieces]
        return [path.joined([pieces[n] for n in members], path) for members in _fill_bins(loads, room)]

    def in_order(self, limit: float) -> list[_Piece]:
        """Fill each piece with the next rows in depth-first order. This cuts through subtrees, but leaves no gaps."""
        pieces: list[_Piece] = []
        for row, path in zip(self._rows, self._paths, strict=True):
            if pieces and self._fits(longer := pieces[-1].joined([row], path), limit):
                pieces[-1] = longer
            else:
                pieces.append(row)
        return pieces

    def by_length(self, limit: float) -> list[_Piece]:
        """Join rows of similar length, each of which is padded to the longest and then costs as much as that."""
        pieces: list[_Piece] = []
        lengths, may_be_padded = self._tree.lengths.tolist(), self._batching.pads_up_to
        for place in np.argsort(-self._tree.lengths, kind="stable").tolist():
            first = pieces[-1].places[0] if pieces else place
            longest, padded = lengths[first], self._rows[first]._replace(places=[place])
            is_alike = longest - lengths[place] <= max(_MOST_PADDING * longest, _HARMLESS_PADDING)
            may_join = pieces and is_alike and longest <= may_be_padded
            if may_join and self._fits(longer := pieces[-1].joined([padded], self._path(0)), limit):
                pieces[-1] = longer
            else:
                pieces.append(self._rows[place])
        return pieces

    def _fits(self, piece: _Piece, limit: float) -> bool:
        return piece.size <= self._budget and piece.cost <= limit


def _most_even(cut: Callable[[float], list[_Piece]], count: int, low: float, high: float) -> list[_Piece] | None:
    """Search for the lowest limit on a piece's cost, between `low` and `high`, at which `count` pieces are enough."""
    best = None
    while high > low * (1 + _PRECISION):
        limit = math.sqrt(low * high)
        if len(pieces := cut(limit)) <= count:
            best, high = pieces, min(limit, max(piece.cost for piece in pieces))
        else:
            low = limit
    return best


def _duration(pieces: Sequence[_Piece], ranks: int) -> float:
    """Return the cost of each round's slowest micro-batch, added up."""
    return sum(sorted((piece.cost for piece in pieces), reverse=True)[::ranks])


def _fill_bins(sizes: Sequence[float], capacity: float) -> list[list[int]]:
    """Pack the items into bins by best-fit decreasing. An item over the capacity gets a bin to itself."""
    bins: list[list[int]] = []
    room: list[tuple[float, int]] = []  # (space left, bin), sorted.
    for item in sorted(range(len(sizes)), key=lambda item: -sizes[item]):
        tightest = bisect_left(room, (sizes[item], 0))
        if tightest < len(room):
            space, number = room.pop(tightest)
        else:
            space, number = capacity, len(bins)
            bins.append([])
        bins[number].append(item)
        insort(room, (space - sizes[item], number))
    return bins
