"""The ids of image tokens. Each is negative, and says which picture and which of its tokens it stands for.

So whatever compares ids, such as the prefix tree and the engine's cache, tells two pictures of one size apart. And a
placeholder that the policy samples has its ordinary id, so it is never taken for a picture.
"""

from collections.abc import Callable, Iterable, Mapping

import numpy as np

from hpo.images.picture import Picture

_INDEX_BITS = 16
KEY_BITS, MOST_TOKENS = 63 - _INDEX_BITS, 1 << _INDEX_BITS


def ids_of(key: int, tokens: int) -> np.ndarray:
    return ~(np.arange(tokens, dtype=np.int64) | key << _INDEX_BITS)


def keys_and_indices(image_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each image token's picture, and its number among that picture's tokens."""
    return np.divmod(~image_ids, MOST_TOKENS)


def by_key(pictures: Iterable[Picture]) -> dict[int, Picture]:
    return {picture.key: picture for picture in pictures}


def spans_of(ids: np.ndarray, pictures: Mapping[int, Picture]) -> list[tuple[Picture, range]]:
    """Return each picture that the ids show, with the places from its first token to its last. It must be whole."""
    places, spans = np.flatnonzero(ids < 0), []
    while len(places):
        picture = pictures.get(int(keys_and_indices(ids[places[:1]])[0][0]))
        if picture is None:
            raise ValueError(f"The context has the id {ids[places[0]]}, which is of no token and of no known image.")
        own, places = np.split(places, [picture.tokens])
        if not np.array_equal(ids[own], ids_of(picture.key, picture.tokens)):
            raise ValueError("The context is cut in the middle of an image. Keep all of an image's ids, or none.")
        spans.append((picture, range(own[0], own[-1] + 1)))
    return spans


def pictures_in(ids: np.ndarray, pictures: Mapping[int, Picture]) -> tuple[Picture, ...]:
    """Return the pictures that the ids show, in order, each as often as it is shown."""
    return tuple(picture for picture, _ in spans_of(ids, pictures))


def runs_of(marked: np.ndarray) -> list[range]:
    """Return the places of each unbroken run of marked tokens."""
    edges = np.flatnonzero(np.diff(marked, prepend=False, append=False))
    return [range(start, stop) for start, stop in edges.reshape(-1, 2).tolist()]


def with_placeholders(ids: np.ndarray, pictures: Mapping[int, Picture]) -> np.ndarray:
    """Return the ids as the model's own processor would give them, which a tokenizer can decode."""
    return np.where(ids < 0, next(iter(pictures.values())).placeholder_id, ids) if pictures else ids


def grid_positions(ids: np.ndarray, pictures: Mapping[int, Picture], columns: Callable[[Picture], int]) -> np.ndarray:
    """Return a row's positions for M-RoPE, as [3, tokens]: time, row and column.

    Text counts up on all three. A picture's tokens keep its first position as their time, and count its grid's rows and
    columns from there. The text after it goes on from the highest position so far.
    """
    steps, offsets = np.ones(len(ids), np.int64), np.zeros((3, len(ids)), np.int64)
    for picture, span in spans_of(ids, pictures):
        own = slice(span.start, span.stop)
        offsets[1:, own] = np.divmod(np.arange(len(span)), columns(picture))
        steps[own] = 0
        steps[span[-1]] = offsets[:, own].max() + 1
    return steps.cumsum() - steps + offsets
