"""Messages whose content is a list of parts, some of which are images."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from hpo.config.verl_aliases import NO_VIDEO
from hpo.data.cells import stored_list
from hpo.data.image_cells import CellReader
from hpo.errors import DataError

Message = dict[str, Any]
PLACEHOLDER = "<image>"
_IMAGE_KINDS = ("image", "image_url", "input_image")
_LABELS = ("type", "text", "detail")  # A part that has no other key names no image.


class UnsupportedMedia(DataError):
    """A row or an observation has video or audio."""


def is_image_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _IMAGE_KINDS


def images_in(messages: Any) -> list[Any]:
    """Return the images of a prompt or a chat whose parts are in hpo's own form."""
    if isinstance(messages, str):
        return []
    contents = (content for message in messages if isinstance(content := message.get("content"), list))
    return [part.get("image") for content in contents for part in content if is_image_part(part)]


def text_of(message: Mapping[str, Any]) -> str:
    """Return a message's text without its images."""
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part["text"] for part in content if not is_image_part(part))


def with_images(messages: Iterable[Message], image_of: Callable[[Any], Any]) -> list[Message]:
    """Return the messages with `image_of(part)` as each image. Those without images are the same objects."""

    def changed(part: Any) -> Any:
        return {"type": "image", "image": image_of(part)} if is_image_part(part) else part

    return [each | {"content": [*map(changed, each["content"])]} if images_in([each]) else each for each in messages]


def refuse_video_and_audio(part: Any) -> None:
    if isinstance(part, Mapping) and (found := re.search("video|audio", str(part.get("type")))):
        raise UnsupportedMedia(f"a message has a part that is {found[0]}. {NO_VIDEO}.")


def refuse_media_columns(fields: Mapping[str, Any]) -> None:
    for column in ("videos", "audios"):
        if column in fields and isinstance(cell := stored_list(fields[column]), list) and cell:
            raise UnsupportedMedia(f"it has {column}. {NO_VIDEO}.")


def with_sources(prompt: Any, cells: Any, column: str, reader: CellReader) -> list[Message]:
    """Return a row's prompt with an `ImageSource` in each image part.

    The column's images go, in order, to each <image> in a text and to each image part that names no image itself.
    """
    cells = stored_list(cells)
    cells = cells if isinstance(cells, list) else [] if cells in (None, "") else [cells]
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if cells:
        messages = [_split_at_placeholders(message) for message in messages]
    left, places = iter(cells), 0

    def is_open(part: Mapping[str, Any]) -> bool:
        return all(name in _LABELS or value is None for name, value in part.items())

    for message in messages:
        if isinstance(content := message.get("content"), list):
            places += sum(is_image_part(part) and is_open(part) for part in content)
    if places != len(cells):
        raise DataError(
            f"its column {column!r} has {len(cells)} image{'s' * (len(cells) != 1)}, and its prompt has {places} "
            f"place{'s' * (places != 1)} for one. Write {PLACEHOLDER} once for each."
        )
    return with_images(messages, lambda part: reader.source(next(left) if is_open(part) else part))


def _split_at_placeholders(message: Message) -> Message:
    if not isinstance(content := message.get("content"), str) or PLACEHOLDER not in content:
        return message
    pieces = filter(None, re.split(f"({PLACEHOLDER})", content))
    parts = [{"type": "image"} if piece == PLACEHOLDER else {"type": "text", "text": piece} for piece in pieces]
    return message | {"content": parts}
