"""The forms in which a row or an observation names an image. The bytes stay on disk until the image is drawn."""

import base64
import io
import os
import re
import tempfile
import threading
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote, urlsplit

from hpo.data import limits
from hpo.errors import DataError
from hpo.images.picture import as_rgb

_OPTIONS = ("min_pixels", "max_pixels", "resized_height", "resized_width")
_CONTENT_KEYS = ("bytes", "image", "image_url", "url", "path")  # `datasets` stores a path beside the bytes.
_FETCH_SECONDS = 60


@dataclass(eq=False)
class ImageSource:
    name: str  # For messages: a path, a URL, or what kind of value the cell was.
    read: Callable[[], bytes]
    options: Mapping[str, int] = field(default_factory=dict)  # The cell's own limits on the size.

    def __deepcopy__(self, memo: Any) -> "ImageSource":
        return self


class Spool:
    """A temporary file for the images that lie inside a data set's rows, so that they take no memory."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115 (it lasts as long as any row that refers to it)
        weakref.finalize(self, file.close)
        return file

    def keep(self, data: bytes) -> Callable[[], bytes]:
        """Store the data, and return a function that reads it again."""
        with self._lock:
            try:
                start = self._file.tell()
                self._file.write(data)
                self._file.flush()
            except OSError as error:
                raise DataError(f"cannot copy an image to {tempfile.gettempdir()}: {error}. Set TMPDIR.") from error
        return partial(self._read, start, len(data))

    def _read(self, start: int, length: int) -> bytes:
        return os.pread(self._file.fileno(), length, start)


@dataclass(frozen=True)
class CellReader:
    fetches_urls: bool
    folder: Path = Path()  # Where relative paths start.
    spool: Spool | None = None  # Without one, bytes stay in memory.

    def source(self, cell: Any) -> ImageSource:
        """Return where a cell's image is. A cell is an image, bytes, a path, a URL, or an object with one of those."""
        options: dict[str, int] = {}
        while isinstance(cell, Mapping):  # OpenAI's form has an object inside another.
            options |= _options(cell)
            if (name := next((name for name in _CONTENT_KEYS if cell.get(name) is not None), None)) is None:
                raise DataError(f"an image needs one of {', '.join(_CONTENT_KEYS)}, and has {list(cell)!r:.80}.")
            if name == "bytes" and isinstance(cell[name], str):  # JSON has no bytes, so people write base64.
                return ImageSource("its bytes", self._kept(_from_base64(cell[name])), options)
            cell = cell[name]
        return ImageSource(*self._located(cell), options)

    def _located(self, cell: Any) -> tuple[str, Callable[[], bytes]]:
        if isinstance(cell, bytes | bytearray):
            return "its bytes", self._kept(bytes(cell))
        if is_pil_image(cell):
            return "a PIL image", self._kept(_as_png(cell))
        if not isinstance(cell, str | os.PathLike) or not (text := os.fspath(cell)):
            raise DataError(f"an image must be a path, a URL, bytes or a PIL image, not {cell!r:.60}.")
        if text.startswith("data:"):
            return "a data URI", self._kept(_from_base64(text.partition(",")[2]))
        if re.match("https?://", text, re.IGNORECASE):
            return self._remote(text)
        path = Path(unquote(urlsplit(text).path) if text.startswith("file:///") else text.removeprefix("file://"))
        path = (self.folder / path.expanduser()).absolute()
        return f"{path!s:.300}", path.read_bytes

    def _remote(self, url: str) -> tuple[str, Callable[[], bytes]]:
        name = re.sub(r"(?<=//)[^/]*@|[?#].*", "", url)  # A password or a signature is not for messages.
        if not self.fetches_urls:
            raise DataError(
                f"the image {name:.200} is remote. To download such images, set data.fetch_image_urls=true."
            )
        fetched: list[Callable[[], bytes]] = []

        def read() -> bytes:
            if not fetched:
                fetched.append(self._kept(_download(url)))
            return fetched[0]()

        return name, read

    def _kept(self, data: bytes) -> Callable[[], bytes]:
        return self.spool.keep(data) if self.spool else lambda: data


def is_pil_image(value: Any) -> bool:
    return any(kind.__module__ == "PIL.Image" for kind in type(value).__mro__)  # A run on text never imports Pillow.


def _options(cell: Mapping[str, Any]) -> dict[str, int]:
    options = {name: cell[name] for name in _OPTIONS if cell.get(name) is not None}
    for name, value in options.items():
        if not isinstance(value, int | float) or not 1 <= value < 1 << 40:
            raise DataError(f"an image's {name} must be a positive number, not {value!r:.60}.")
    if ("resized_height" in options) != ("resized_width" in options):
        raise DataError("an image needs both resized_height and resized_width, or neither.")
    return {name: int(value) for name, value in options.items()}


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text)
    except ValueError as error:
        raise DataError(f"an image is not valid base64: {error}.") from None


def _as_png(image: Any) -> bytes:
    file = io.BytesIO()
    try:
        as_rgb(image).save(file, "PNG", compress_level=1)
    except (OSError, ValueError) as error:
        raise DataError(f"cannot read a PIL image: {error}.") from error
    return file.getvalue()


def _download(url: str) -> bytes:
    import httpx

    data = bytearray()
    try:
        with httpx.stream("GET", url, timeout=_FETCH_SECONDS, follow_redirects=True) as response:
            if not response.is_success:
                raise OSError(f"the server answers {response.status_code} {response.reason_phrase}")
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) > limits.MAX_ROW_SIZE:
                    raise OSError(f"it has over {limits.MAX_ROW_SIZE:,} bytes")
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise OSError(f"{type(error).__name__}: {error}") from error
    return bytes(data)
