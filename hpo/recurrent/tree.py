"""Convolutions and the delta rule over a prefix tree, where each token continues from the one before it in its rows."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import conv1d, pad

from hpo.recurrent.delta_rule import gated_delta_rule
from hpo.recurrent.sequences import Sequences, upload

if TYPE_CHECKING:
    from hpo.attention.packing import Segment

_NONE = -1  # What the first token of a row follows.


@dataclass(frozen=True)
class Node:
    """A run of tokens that others continue from only at its end."""

    tokens: range
    follows: int  # The packed index of the parent's last token.


@dataclass(frozen=True)
class _Wave:
    """Nodes that run in one kernel call."""

    sequences: Sequences
    # Each node's index among the final states that it may start from, after a state of zeros. None if all are roots.
    parents: Tensor | None


@dataclass(frozen=True)
class _Schedule:
    order: Tensor  # The packed indices of the tokens, wave after wave.
    places: Tensor  # The inverse of that permutation.
    inner: list[_Wave]  # The nodes that have children, level by level.
    leaves: _Wave


class TreeRecurrence:
    """The `Recurrence` of packed rows. It does nothing until a layer calls it, so other models pay nothing for it.

    The segments must cover the packed tokens in order.
    """

    def __init__(self, segments: Sequence["Segment"], device: torch.device) -> None:
        self._segments, self._device = segments, device
        self._windows: dict[int, tuple[Tensor, Tensor]] = {}

    def convolve(self, inputs: Tensor, weight: Tensor, bias: Tensor | None, layer: int) -> Tensor:
        if (width := weight.shape[1]) not in self._windows:
            line, windows = _with_history(self._chains, width - 1)
            # The inputs get a first row of zeros, which stands for the tokens before a row's start.
            self._windows[width] = upload(line + 1, self._device), upload(windows, self._device)
        sources, places = self._windows[width]
        # Many branches may read one token, and going through float32 adds up their gradients in that type.
        extended = pad(inputs, (0, 0, 1, 0)).float().index_select(0, sources).to(inputs.dtype)
        return conv1d(extended.T[None], weight[:, None], bias, groups=len(weight))[0].T.index_select(0, places)

    def delta_rule(
        self, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, layer: int
    ) -> Tensor:
        schedule = self._schedule
        waves = [*schedule.inner, schedule.leaves]
        sizes = [int(wave.sequences.lengths.sum()) for wave in waves]
        parts = [part.index_select(0, schedule.order).split(sizes) for part in (query, key, value, log_decay, beta)]
        zeros = log_decay.new_zeros(1, value.shape[1], key.shape[2], value.shape[2], dtype=torch.float32)
        outputs: list[Tensor] = []
        finals: list[Tensor] = []
        for wave, q, k, v, g, b in zip(waves, *parts, strict=True):
            is_inner, initial = wave is not schedule.leaves, None
            if wave.parents is not None:
                initial = torch.cat([zeros, *(finals[-1:] if is_inner else finals)]).index_select(0, wave.parents)
            output, final = gated_delta_rule(q, k, v, g, b, wave.sequences, initial, wants_states=is_inner)
            outputs.append(output)
            finals += [] if final is None else [final]
        return torch.cat(outputs).index_select(0, schedule.places)

    @cached_property
    def _chains(self) -> list[tuple[range, int]]:
        """Each segment's tokens, and the token that its first one follows."""
        return [(each.own, each.prompt[-1] if each.prompt else _NONE) for each in self._segments if each.own]

    @cached_property
    def _schedule(self) -> _Schedule:
        levels, leaves = _in_waves(self._chains)
        inner = [self._wave(level, parents) for parents, level in pairwise([[], *levels])]
        inner_nodes = [node for level in levels for node in level]
        order = np.concatenate([np.arange(node.tokens.start, node.tokens.stop) for node in [*inner_nodes, *leaves]])
        order_and_inverse = upload(order, self._device), upload(order.argsort(), self._device)
        return _Schedule(*order_and_inverse, inner, self._wave(leaves, inner_nodes))

    def _wave(self, nodes: list[Node], finished: list[Node]) -> _Wave:
        numbers = {_NONE: 0} | {node.tokens[-1]: number for number, node in enumerate(finished, start=1)}
        parents = upload([numbers[node.follows] for node in nodes], self._device) if finished else None
        return _Wave(Sequences([len(node.tokens) for node in nodes], self._device), parents)


def _in_waves(chains: list[tuple[range, int]]) -> tuple[list[list[Node]], list[Node]]:
    """Cut the chains after each token that a branch follows. Return the inner nodes by depth, and the leaves.

    Nothing waits for a leaf, so the leaves of all depths can run together, after the rest.
    """
    forks = np.unique([follows for _, follows in chains])
    nodes = []
    for tokens, follows in chains:
        cuts = forks[np.searchsorted(forks, tokens.start) : np.searchsorted(forks, tokens[-1])] + 1
        for start, stop in pairwise([tokens.start, *cuts.tolist(), tokens.stop]):
            nodes.append(Node(range(start, stop), follows if start == tokens.start else start - 1))
    followed, depths = {node.follows for node in nodes}, {_NONE: -1}
    levels, leaves = defaultdict[int, list[Node]](list), list[Node]()
    for node in nodes:
        depth = depths[node.tokens[-1]] = depths[node.follows] + 1
        (levels[depth] if node.tokens[-1] in followed else leaves).append(node)
    return [levels[depth] for depth in range(len(levels))], leaves


def _with_history(chains: list[tuple[range, int]], history: int) -> tuple[np.ndarray, np.ndarray]:
    """Lay the chains end to end, each after the `history` tokens that lead up to it, for one plain convolution.

    Return the packed index of each token in that line, and the index of the window that ends in each packed token.
    """
    starts, lengths = np.array([(tokens.start, len(tokens)) for tokens, _ in chains]).T
    tokens = np.arange(lengths.sum())
    before = np.append(tokens - 1, _NONE)  # The last entry says that nothing comes before nothing.
    before[starts] = [follows for _, follows in chains]
    windows = tokens + history * np.repeat(np.arange(len(chains)), lengths)
    line = np.empty(len(tokens) + history * len(chains), dtype=np.int64)
    line[windows + history] = tokens
    earlier = starts
    for offset in reversed(range(history)):
        earlier = line[windows[starts] + offset] = before[earlier]
    return line, windows
