"""Covering the pairs of a query and a key that a tree allows with rectangles and triangles, which need no mask."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hpo.attention.packing import Segment


@dataclass(frozen=True)
class Block:
    """Queries that see all of these keys. In a causal block, the last query sees all and each before it one fewer.

    A causal block whose ranges both run backwards is therefore an upper triangle.
    """

    queries: range
    keys: range
    causal: bool = False


def blocks_of(segments: Sequence[Segment], window: int | None) -> Iterator[Block]:
    """Yield blocks that hold each visible pair once. The first are those of each segment with itself.

    Only these first ones can hold pairs that are too far apart for the window, which the kernel must then leave out.
    """
    for segment in segments:
        yield Block(segment.queries, segment.own[-len(segment.queries) :], causal=True)
    by_chain = defaultdict[int, list[Block]](list)
    for segment in segments:
        between = 0  # The number of tokens between these keys and the first query.
        for keys in reversed((*segment.context, segment.own[: -len(segment.queries)])):
            for block in _within_reach(segment.queries, keys, None if window is None else window - between):
                if block.causal:
                    yield block
                else:
                    by_chain[keys.start].append(block)
            between += len(keys)
    for rectangles in by_chain.values():
        yield from _sharing_keys(rectangles)


def blocks_ahead(segments: Sequence[Segment], runs: Sequence[range]) -> Iterator[Block]:
    """Yield blocks in which each token of these runs sees the later ones of its run. No window limits those."""
    for segment in segments if runs else ():
        own = segment.own[-len(segment.queries) :]
        for run in runs[bisect_right(runs, own.start, key=lambda run: run.stop) :]:
            if run.start >= own.stop:
                break
            start, stop = max(run.start, own.start), min(run.stop, own.stop)
            queries = segment.queries[start - own.start : stop - own.start]
            if len(queries) > 1:
                yield Block(queries[:-1][::-1], range(start + 1, stop)[::-1], causal=True)
            if stop < run.stop:  # With ring attention, another rank has the rest of the run's queries.
                yield Block(queries, range(stop, run.stop))


def _within_reach(queries: range, keys: range, window: int | None) -> list[Block]:
    """Return the blocks of queries that directly follow these keys."""
    if window is None:
        blocks = [Block(queries, keys)]
    else:
        # Early queries see all the keys. Each later one loses a key at the far end, which makes an upper triangle.
        early = max(window - len(keys), 0)
        later, first = queries[early : max(window - 1, 0)], early + len(keys) - window + 1
        fringe, near = keys[first : first + len(later)], keys[first + len(later) :]
        blocks = [Block(queries[:early], keys), Block(later, near), Block(later[::-1], fringe[::-1], causal=True)]
    return [block for block in blocks if block.queries and block.keys]


def _sharing_keys(rectangles: Sequence[Block]) -> Iterator[Block]:
    """Yield the same pairs, in blocks that read the keys which neighbouring queries have in common only once.

    The m branches off one chain see ever shorter prefixes of it, like a staircase. Taking out what they all see and
    halving the rest gives m blocks, of which a query or a key is in about log2(m).
    """
    for run in _neighbours(rectangles):
        common = range(max(block.keys.start for block in run), min(block.keys.stop for block in run))
        rests = [run]
        if common:
            yield Block(range(run[0].queries.start, run[-1].queries.stop), common)
            rests = [
                [Block(each.queries, range(each.keys.start, common.start)) for each in run],
                [Block(each.queries, range(common.stop, each.keys.stop)) for each in run],
            ]
        for rest in rests:
            left = [block for block in rest if block.keys]
            yield from _sharing_keys(left[: len(left) // 2])
            yield from _sharing_keys(left[len(left) // 2 :])


def _neighbours(rectangles: Sequence[Block]) -> list[list[Block]]:
    """Group the blocks whose queries follow one another, and join those of them that have the same keys."""
    runs: list[list[Block]] = []
    for block in rectangles:
        if not runs or runs[-1][-1].queries.stop != block.queries.start:
            runs.append([block])
        elif runs[-1][-1].keys == block.keys:
            runs[-1][-1] = Block(range(runs[-1][-1].queries.start, block.queries.stop), block.keys)
        else:
            runs[-1].append(block)
    return runs
