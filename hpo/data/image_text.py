"""Carrying pictures through a chat template and a tokenizer.

In a rendered chat, a mark stands for each picture and says which it is. So code that compares, cuts and joins such
texts needs to know nothing of images. Encoding turns a mark into the picture's ids, with the family's markup around.
"""

import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from hpo.config.schema import DataConfig
from hpo.data.image_reader import ImageReader
from hpo.data.message_parts import Message, images_in, is_image_part
from hpo.errors import ConfigError
from hpo.families.vision import Vision
from hpo.images.picture import Picture
from hpo.images.token_ids import ids_of, spans_of

_SECRET = secrets.randbits(48)  # So that no text can pass for a picture.
_MARK = re.compile(rf"_{_SECRET}_(\d+)_(\d+)_(\d+)_")


def _mark(picture: Picture) -> str:
    return f"_{_SECRET}_{picture.key}_{picture.width}_{picture.height}_"


def has_marks(text: str) -> bool:
    return f"_{_SECRET}_" in text


class ImageText:
    def __init__(self, vision: Vision, tokenizer: Any, config: DataConfig) -> None:
        self._vision, self._tokenizer = vision, tokenizer
        if (token_id := tokenizer.get_added_vocab().get(vision.image_token)) is None:
            raise ConfigError(f"The model's tokenizer has no token {vision.image_token}, which images need.")
        self._token_id, self.reader = token_id, ImageReader(vision, config, token_id)

    def rendered(self, messages: Sequence[Message], template: Callable[[list[Message]], str]) -> str:
        """Return the template's text, with a mark in place of the placeholder that it writes for each picture."""
        pieces, start = [], 0
        text = template([_with_marks(each) if images_in([each]) else each for each in messages])
        for found in _MARK.finditer(text):
            before, placeholder, after = text[start : found.start()].rpartition(self._vision.placeholder)
            pieces += [before, found[0], after] if placeholder else [after]
            start = found.end()
        text = "".join([*pieces, text[start:]])
        for message in messages:
            if not all(_mark(picture) in text for picture in images_in([message])):
                raise ConfigError(
                    f"The chat template does not write {self._vision.placeholder} for an image in a message of the "
                    f"role {message.get('role')!r}."
                )
        return text

    def encoded(self, text: str, encode: Callable[[str], list[int]]) -> list[int]:
        """Return the ids of a text with marks. It is tokenised whole, with one token for each run of features."""
        token, pieces, start = self._vision.image_token, [], 0
        runs: list[np.ndarray | None] = []  # For each time that the token is spelt. The text's own are not images.
        for found in _MARK.finditer(text):
            key, width, height = map(int, found.groups())
            pieces.append(text[start : found.start()])
            runs += [None] * pieces[-1].count(token)
            ids, start = ids_of(key, self._vision.tokens(width, height)), found.end()
            for piece in self._vision.layout(width, height):
                pieces.append(piece if isinstance(piece, str) else token)
                if isinstance(piece, int):
                    runs.append(ids[:piece])
                    ids = ids[piece:]
        left, result = iter(runs), list[int]()
        for number in encode("".join([*pieces, text[start:]])):
            run = next(left, None) if number == self._token_id else None
            result += [number] if run is None else run.tolist()
        return result

    def extents(self, ids: np.ndarray, pictures: Mapping[int, Picture]) -> list[range]:
        """Return the places of each picture in the ids, with the markup around it."""
        extents = []
        for picture, span in spans_of(ids, pictures):
            layout = self._vision.layout(picture.width, picture.height)
            before, after = (self._vision.template_margin + self._length(each) for each in (layout[0], layout[-1]))
            extents.append(range(max(span.start - before, 0), span.stop + after))
        return extents

    def _length(self, markup: str | int) -> int:
        return len(self._tokenizer.encode(markup, add_special_tokens=False)) if isinstance(markup, str) else 0


def _with_marks(message: Message) -> Message:
    parts = []
    for part in message["content"]:
        parts += [{"type": "image"}, {"type": "text", "text": _mark(part["image"])}] if is_image_part(part) else [part]
    return message | {"content": parts}
