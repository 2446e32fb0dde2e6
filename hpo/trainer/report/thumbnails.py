"""The pictures of the groups that the report shows."""

import base64
import io
from collections.abc import Mapping
from itertools import groupby
from typing import Any

import numpy as np

from hpo.images.picture import Picture
from hpo.images.token_ids import keys_and_indices

MOST_THUMBNAILS = 32  # In one step's groups. Each takes about 3 kB, and at most about 8.
_SIDE, _QUALITY = 112, 60


def one_id_a_run(ids: np.ndarray) -> np.ndarray:
    """Return the ids with only the first of each run of image tokens, so that pictures leave room for the text."""
    is_image = ids < 0
    return ids[~(is_image & np.concatenate([[False], is_image[:-1]])[: len(ids)])]


class GroupPictures:
    """Numbers a group's pictures in the order in which its texts mention them."""

    def __init__(self, tokenizer: Any, pictures: Mapping[int, Picture]) -> None:
        self._tokenizer, self._pictures = tokenizer, pictures
        self._numbers: dict[int, int] = {}

    def decode(self, ids: np.ndarray) -> str:
        pieces = []
        for is_image, run in groupby(ids.tolist(), key=lambda number: number < 0):
            if is_image:
                key = int(keys_and_indices(np.array(next(run)))[0])
                pieces.append(f"[image {self._numbers.setdefault(key, len(self._numbers) + 1)}]")
            else:
                pieces.append(self._tokenizer.decode(list(run)))
        return "".join(pieces)

    def thumbnails(self, most: int) -> dict[str, Any]:
        """Return what the group's excerpt says about the pictures that `decode` has met."""
        shown = [_thumbnail(self._pictures[key]) for key in list(self._numbers)[:most]]
        return {"images": shown, "more_images": len(self._numbers) - len(shown)} if shown else {}


def _thumbnail(picture: Picture) -> dict[str, Any]:
    image, file = picture.to_pil(), io.BytesIO()
    image.thumbnail((_SIDE, _SIDE))
    image.save(file, "JPEG", quality=_QUALITY, optimize=True)
    return {
        "jpeg": base64.b64encode(file.getvalue()).decode(),
        "size": [picture.width, picture.height],
        "tokens": picture.tokens,
    }
