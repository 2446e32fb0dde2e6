"""Rows that need no download: the quickstarts' tasks, and blank ones for an environment that sets its own problems."""

import random
import re
from collections.abc import Iterator
from itertools import product
from typing import Any

from hpo.errors import DataError
from hpo.seeding import derive_seed

_TEST_ROWS = 32
_DOT_ROWS = {"dots/train": 240, "dots/test": 32}
_COLOURS = ("red", "green", "blue", "orange", "purple", "black")


def generated_rows(name: str) -> Iterator[dict[str, Any]]:
    if blank := re.fullmatch(r"blank/(.+)/([0-9]+)", name):
        return ({"data_source": blank[1], "prompt": blank[1]} for _ in range(int(blank[2])))
    return _dots(name) if name in _DOT_ROWS else _sums(name)


def _dots(name: str) -> Iterator[dict[str, Any]]:
    """Yield pictures of one to four dots to count. Every row has the same text, so only the picture tells."""
    from PIL import Image, ImageDraw

    for number in range(_DOT_ROWS[name]):
        draw, count = random.Random(derive_seed(name, number)), number % 4 + 1
        image = Image.new("RGB", (256, 256), "white")
        for cell in draw.sample(range(16), count):
            x, y = (64 * place + draw.randrange(4, 24) for place in divmod(cell, 4))
            ImageDraw.Draw(image).ellipse((x, y, x + 36, y + 36), fill=draw.choice(_COLOURS))
        yield {
            "data_source": "hpo/dots",
            "prompt": [{"role": "user", "content": "<image>How many dots are there?"}],
            "images": [image],
            "reward_model": {"style": "rule", "ground_truth": str(count)},
        }


def _sums(name: str) -> Iterator[dict[str, Any]]:
    """Yield one split of the 100 sums of two digits. Validation asks only sums that training never saw."""
    pairs = sorted(product(range(10), repeat=2), key=lambda pair: derive_seed(*pair))
    splits = {"addition/train": pairs[_TEST_ROWS:], "addition/test": pairs[:_TEST_ROWS]}
    if name not in splits:
        raise DataError(
            f"There is no generated task called {name!r}. Known: {', '.join([*splits, *_DOT_ROWS])}, blank/NAME/ROWS."
        )
    for a, b in splits[name]:
        yield {
            "data_source": "hpo/addition",
            "prompt": [{"role": "user", "content": f"What is {a} + {b}?"}],
            "reward_model": {"style": "rule", "ground_truth": str(a + b)},
        }
