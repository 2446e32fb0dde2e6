"""Laying a prefix tree out as one sequence of tokens, in depth-first order."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hpo.attention.prefix_tree import Node, PrefixTree


@dataclass(frozen=True)
class Segment:
    """Consecutive tokens of one chain, and the packed indices of the keys that they see.

    A chain is a path down the tree that ends in a leaf. It starts at the root, or branches off an earlier chain.
    """

    queries: range  # The tokens' indices among the local queries. With ring attention, not all tokens are local.
    own: range  # Their chain, from its start to the last of them.
    prompt: range = range(0)  # The chain that theirs branches off, up to the branch.
    ancestors: tuple[range, ...] = ()  # Likewise, the chains before that one, from the root on.

    @property
    def context(self) -> tuple[range, ...]:
        """The tokens that come before the chain in its rows."""
        return (*self.ancestors, self.prompt) if self.prompt else ()


@dataclass(frozen=True)
class PackedRows:
    input_ids: Tensor  # [tokens]
    position_ids: Tensor  # [tokens], or [3, tokens] for M-RoPE. Positions count along the path from the root.
    segments: tuple[Segment, ...]  # One for each chain, in packed order.
    # [response tokens], in row order: the packed index of the hidden state that predicts each response token.
    predictors: Tensor
    paths: tuple[tuple[range, ...], ...] = ()  # The packed indices of each row's tokens.
    both_ways: tuple[range, ...] = ()  # Runs of tokens, each within a chain, that also see their run's later ones.

    def places(self, row: int) -> np.ndarray:
        """Return the packed index of each token of a row's prompt and response."""
        return _indices(self.paths[row])


def pack(
    prompts: Sequence[np.ndarray],
    responses: Sequence[np.ndarray],
    prefixes: PrefixTree | Sequence[Hashable],
    device: torch.device,
) -> PackedRows:
    """Pack the rows into one sequence. `prefixes` is their tree, or labels that say which rows may share tokens."""
    if not all(map(len, prompts)):
        raise ValueError("A prompt needs at least one token, to predict the first of its response")
    tree = prefixes if isinstance(prefixes, PrefixTree) else PrefixTree.of(prompts, responses, prefixes)
    ids, positions, segments, paths = [], [], [], {}
    for row, context, own in _chains(tree):
        paths[row], start = (*context, own), sum(map(len, context))
        if own:  # A row has no tokens of its own if another row equals it or continues it.
            ids.append(np.concatenate([prompts[row], responses[row]])[start:])
            positions.append(np.arange(start, start + len(own)))
            segments.append(Segment(own, own, context[-1], context[:-1]) if context else Segment(own, own))
    in_row_order = tuple(paths[row] for row in range(len(prompts)))
    predictors = [_indices(path)[len(prompt) - 1 : -1] for path, prompt in zip(in_row_order, prompts, strict=True)]
    return PackedRows(
        joined(ids, device), joined(positions, device), tuple(segments), joined(predictors, device), in_row_order
    )


def _chains(tree: PrefixTree) -> Iterator[tuple[int, tuple[range, ...], range]]:
    """Yield the row in which each chain ends, and the packed indices of the chain's context and of its own tokens.

    At a branch, a chain goes on into the child with the most rows. A side branch then has at most half of the rows, so
    a context is in at most log2(rows) pieces, however deep the tree is.
    """
    pending: list[tuple[Node, tuple[range, ...]]] = [(child, ()) for child in reversed(tree.nodes()[-1].children)]
    end = 0
    while pending:
        node, context = pending.pop()
        offset = end - sum(map(len, context))  # From a depth on this chain to a packed index.
        while node.children:
            *sides, heaviest = sorted(node.children, key=lambda child: (len(child.places), child.depth))
            pending += [(side, (*context, range(end, offset + node.depth))) for side in sides]
            node = heaviest
        yield int(tree.rows[node.places.start]), context, range(end, offset + node.depth)
        end = offset + node.depth


def _indices(spans: Sequence[range]) -> np.ndarray:
    return np.concatenate([np.arange(span.start, span.stop, span.step) for span in spans])


def places_of(spans: Sequence[range], device: torch.device) -> Tensor:
    return joined([_indices(spans)], device)


def joined(parts: Sequence[np.ndarray], device: torch.device) -> Tensor:
    """Concatenate integer arrays into one int64 tensor on `device`."""
    return torch.from_numpy(np.concatenate(list(parts)).astype(np.int64)).to(device)
