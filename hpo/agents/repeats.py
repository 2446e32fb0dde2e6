"""Telling what a rewritten context repeats from what is new in it, by the ids alone."""

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

from hpo.attention.prefix_tree import shared_start

_TELLING_TOKENS = 8  # A shorter match may be chance: many messages end in a full stop and the end token.


def repeated_length(context: np.ndarray, rows: Sequence[np.ndarray], reply_length: int) -> int:
    """Return how many leading ids of `context` repeat the earlier `rows`, the last of which ends with the last reply.

    This history runs up to where the context repeats the end of the last row. If there is no such place, it is the
    longest prefix that the context shares with any row.
    """
    start = max(shared_start(context, row) for row in rows)
    # Encoding each id as a character lets us use Python's substring search, which takes linear time.
    numbers = np.unique(np.concatenate([context[start:], rows[-1]]), return_inverse=True)[1]  # An image's are negative.
    rest, last = ("".join(map(chr, ids.tolist())) for ids in np.split(numbers, [len(context) - start]))
    length = bisect_left(range(1, len(last) + 1), True, key=lambda size: last[-size:] not in rest)
    place = rest.find(last[len(last) - length :])
    is_telling = place == 0 or length >= max(min(reply_length, _TELLING_TOKENS), 2)
    return start + place + length if is_telling else start
