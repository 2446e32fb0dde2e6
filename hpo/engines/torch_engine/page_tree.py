"""Which tokens the cache's pages hold, and who reads them. All of this is on the host.

The pages form a prefix tree. These hold between calls:

- A page is only ever appended to, and each reader sees a leading part of it. So nothing is copied at a branch.
- Whoever uses a page uses all its ancestors too. The page that has been idle longest is therefore a leaf.
- Each page number has a slot in the storage, and no two have the same.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from torch import Tensor

from hpo.attention.prefix_tree import shared_start
from hpo.engines.torch_engine.recurrent_state import Part
from hpo.plan.budgets import CACHE_GROWTH

# Pages whose numbers of readers lie between the same two of these are read in one call.
_READER_BOUNDS = np.array([0, 1, 8, 64, 512])


class Snapshot(NamedTuple):
    """What is needed, besides the keys and values, to go on after some token."""

    states: dict[Part, Tensor]  # Those of the recurrent layers.
    hidden: Tensor | None = None  # The token's last hidden state, if a context ended here.
    experts: np.ndarray | None = None  # Those of that context, in one array for all its samples.


@dataclass(eq=False)
class Page:
    number: int
    start: int  # The position of its first token.
    parent: "Page | None"
    key: Hashable  # Its namespace and its first token.
    ids: np.ndarray
    length: int = 0
    # By how many of this page's tokens they follow, and then by their keys. Samples can make equal branches.
    children: dict[int, dict[Hashable, list["Page"]]] = field(default_factory=dict)
    snapshots: dict[int, Snapshot] = field(default_factory=dict)  # By how many of its tokens they follow.
    experts: np.ndarray | None = None
    readers: int = 0  # Running samples.
    waiters: int = 0  # Episodes that are between two turns.


@dataclass(eq=False)
class Path:
    """A sequence's pages. It sees each of them up to where the next one starts."""

    namespace: Hashable  # Only paths with equal ones share pages.
    pages: list[Page]
    length: int

    def __post_init__(self) -> None:
        self.numbers = np.array([page.number for page in self.pages], dtype=np.int64)

    @property
    def snapshot(self) -> Snapshot | None:
        return self.pages[-1].snapshots.get(self.length - self.pages[-1].start) if self.pages else None

    def copy(self) -> "Path":
        return Path(self.namespace, list(self.pages), self.length)

    def spans(self, first: int = 0) -> Iterator[tuple[Page, slice]]:
        """Yield the pages that hold the tokens from position `first` on, with those tokens' places, last page first."""
        end = self.length
        for page in reversed(self.pages):
            if end <= first:
                return
            yield page, slice(max(first - page.start, 0), end - page.start)
            end = page.start


class Reads(NamedTuple):
    """A decoding step's reads. Each array has an entry for each page of each path, path after path."""

    paths: np.ndarray
    slots: np.ndarray
    starts: np.ndarray
    counts: np.ndarray  # How many of the page's tokens the path sees.
    calls: list[range]  # Runs of slots whose pages have about as many readers. They begin at 0, and have no gaps.


class PageTree:
    def __init__(self, page_tokens: int, most_pages: int, most_states: int = 0) -> None:
        """`most_states` is the number of snapshots with recurrent states that may be kept."""
        self.page_tokens, self.most_pages, self._most_states = page_tokens, most_pages, most_states
        self.clear(keeps_capacity=False)

    def clear(self, keeps_capacity: bool = True) -> None:
        """Forget everything. No path may be held."""
        capacity: int = self.capacity if keeps_capacity else 0
        self._slots, self._starts = np.arange(capacity), np.zeros(capacity, np.int64)  # By page number.
        self._is_free = np.ones(capacity, np.bool_)
        self._root = Page(-1, 0, None, None, np.empty(0, np.int64))
        # These three are in the order of eviction.
        self._idle: dict[Page, None] = {}
        self.turns: dict[str, Path] = {}
        self._with_states: dict[tuple[Page, int], None] = {}
        self._read_pages = 0

    @property
    def capacity(self) -> int:
        return len(self._slots)

    def match(self, ids: np.ndarray, namespace: Hashable, needs_states: bool) -> Path:
        """Return the longest start of `ids` that needs no prefill. That is all of it only with a saved hidden state.

        Keys can be cut anywhere. A recurrent state cannot be taken back, so such a model goes on only from a snapshot.
        """
        last, length, unvisited = self._root, 0, [self._root]
        while unvisited:
            page = unvisited.pop()
            rest = ids[page.start :]
            usable = same = shared_start(page.ids[: page.length], rest)
            if same == len(rest) and (same not in page.snapshots or page.snapshots[same].hidden is None):
                usable -= 1
            if needs_states:
                usable = max((count for count in page.snapshots if count <= usable), default=0)
            if usable and page.start + usable > length:
                last, length = page, page.start + usable
            for count, by_key in page.children.items():
                if count <= same and count < len(rest):
                    unvisited += by_key.get((namespace, int(rest[count])), ())
        pages = []
        while last.parent is not None:
            pages.append(last)
            last = last.parent
        return Path(namespace, pages[::-1], length)

    def spare_pages(self, path: Path, new_tokens: int) -> int:
        """Return how many pages running samples could still have, once this path is held and extended."""
        new_pages = -(-max(new_tokens - self._room(path), 0) // self.page_tokens)
        return self.most_pages - self._read_pages - sum(not page.readers for page in path.pages) - new_pages

    def hold(self, path: Path) -> None:
        for page in path.pages:
            self._read_pages += not page.readers
            page.readers += 1
            self._idle.pop(page, None)

    def extend(self, path: Path, ids: Sequence[int] | np.ndarray) -> bool:
        """Give a held path places for more tokens. Return False if running samples have all the pages."""
        while len(ids):
            if not (room := self._room(path)):
                if self._read_pages >= self.most_pages:
                    return False
                self._branch(path, int(ids[0]))
                room = self.page_tokens
            page, taken = path.pages[-1], ids[:room]
            page.ids[page.length : page.length + len(taken)] = taken
            page.length, path.length, ids = page.length + len(taken), path.length + len(taken), ids[room:]
        return True

    def release(self, path: Path, kept_tokens: int) -> None:
        """Let go of a path. The pages of its first tokens stay until their room is needed."""
        for page in reversed(path.pages):
            page.readers -= 1
            self._read_pages -= not page.readers
            self._note_if_idle(page)
            if page.start >= kept_tokens and page in self._idle and not page.children:
                self._evict(page)

    def keep_turn(self, episode: str, path: Path) -> None:
        """Keep a held path for the episode's next turn, for as long as the running samples leave room."""
        self.drop_turn(episode)
        self.turns[episode] = path
        for page in path.pages:
            page.waiters += 1

    def drop_turn(self, episode: str | None) -> None:
        if episode in self.turns:
            for page in reversed(self.turns.pop(episode).pages):
                page.waiters -= 1
                self._note_if_idle(page)

    def save(self, path: Path, snapshot: Snapshot) -> None:
        page, count = path.pages[-1], path.length - path.pages[-1].start
        page.snapshots[count] = snapshot
        if snapshot.states:
            self._with_states.pop((page, count), None)
            self._with_states[page, count] = None
        if len(self._with_states) > self._most_states:
            page, count = next(iter(self._with_states))
            del self._with_states[page, count], page.snapshots[count]

    def places(self, path: Path) -> np.ndarray:
        """Return [2, tokens]: the slot of each token's page, and its place in that page."""
        starts = self._starts[path.numbers]
        counts = np.diff(starts, append=path.length)
        return np.stack([self._slots[path.numbers].repeat(counts), np.arange(path.length) - starts.repeat(counts)])

    def arrange(self, paths: Sequence[Path]) -> tuple[Reads, np.ndarray]:
        """Sort the pages by their numbers of readers, so that a decoding step reads a few slices and copies nothing.

        Return the step's reads, and the moves that the storage must make first, as [source slots, target slots].
        """
        numbers, sizes = np.concatenate([path.numbers for path in paths]), [len(path.pages) for path in paths]
        kinds = np.searchsorted(_READER_BOUNDS, np.bincount(numbers, minlength=self.capacity))
        per_kind = np.bincount(kinds)[::-1]  # The pages with one reader change most often, so they come last.
        wanted = np.arange(len(per_kind))[::-1].repeat(per_kind)
        misplaced = np.flatnonzero(kinds != wanted[self._slots])
        misplaced = misplaced[np.argsort(-kinds[misplaced], kind="stable")]
        moves = np.stack([self._slots[misplaced], np.sort(self._slots[misplaced])])
        self._slots[misplaced] = moves[1]

        starts = self._starts[numbers]
        ends = np.roll(starts, -1)
        ends[np.cumsum(sizes) - 1] = [path.length for path in paths]
        calls = [range(end - size, end) for size, end in zip(per_kind[:-1], per_kind.cumsum(), strict=False) if size]
        reads = Reads(np.arange(len(paths)).repeat(sizes), self._slots[numbers], starts, ends - starts, calls)
        return reads, moves[:, ~self._is_free[misplaced]]

    def _room(self, path: Path) -> int:
        """Return how many tokens the path can add to its last page. Only one that sees all of a page may append."""
        if path.pages and path.length == path.pages[-1].start + path.pages[-1].length:
            return self.page_tokens - path.pages[-1].length
        return 0

    def _branch(self, path: Path, first_id: int) -> None:
        parent, number = path.pages[-1] if path.pages else self._root, self._take_number()
        page = Page(number, path.length, parent, (path.namespace, first_id), np.empty(self.page_tokens, np.int64))
        parent.children.setdefault(page.start - parent.start, {}).setdefault(page.key, []).append(page)
        self._starts[number], page.readers = page.start, 1
        self._read_pages += 1
        path.pages.append(page)
        path.numbers = np.append(path.numbers, number)

    def _take_number(self) -> int:
        """Idle pages are only a chance of reuse, so the cache does not grow for their sake. It does for turns."""
        while not self._is_free.any():
            if self._idle:
                self._evict(next(iter(self._idle)))
            elif self.capacity < self.most_pages:
                new = np.arange(self.capacity, min(int(self.capacity * CACHE_GROWTH) + 1, self.most_pages))
                self._slots, self._starts = np.append(self._slots, new), np.append(self._starts, new)
                self._is_free = np.append(self._is_free, np.ones(len(new), np.bool_))
            else:
                self.drop_turn(next(iter(self.turns)))
        number = int(np.where(self._is_free, self._slots, self.capacity).argmin())  # A low slot seldom has to move.
        self._is_free[number] = False
        return number

    def _note_if_idle(self, page: Page) -> None:
        if not page.readers and not page.waiters:
            self._idle[page] = None

    def _evict(self, page: Page) -> None:
        assert page.parent is not None and not page.children
        by_key = page.parent.children[count := page.start - page.parent.start]
        by_key[page.key].remove(page)
        if not by_key[page.key]:
            del by_key[page.key]
        if not by_key:
            del page.parent.children[count]
        for count in page.snapshots:
            self._with_states.pop((page, count), None)
        del self._idle[page]
        self._is_free[page.number] = True
