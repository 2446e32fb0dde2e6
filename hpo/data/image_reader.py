"""From an image's source to a `Picture`, at the size at which the model's processor gets it."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hpo.config.schema import DataConfig
from hpo.data.image_cells import ImageSource
from hpo.errors import DataError
from hpo.families.vision import Vision
from hpo.images.picture import FORMATS, Picture, as_rgb, open_image
from hpo.images.sizes import fitted
from hpo.images.token_ids import KEY_BITS, MOST_TOKENS

_USUAL_PATCH, _LEAST_UNITS, _MOST_UNITS = 14, 4, 16384  # A unit is 2 x 2 patches. These are verl's bounds.
_ORIENTATION, _SIDEWAYS = 0x0112, (5, 6, 7, 8)  # EXIF's tag, and its values for a quarter turn.


class ImageReader:
    def __init__(self, vision: Vision, config: DataConfig, placeholder_id: int = 0) -> None:
        self._vision, self._config, self._placeholder_id = vision, config, placeholder_id

    def outline(self, source: ImageSource) -> Picture:
        """Return a picture of the right size that has no data. That takes only the file's header, except for a PNG."""
        with _reading(source):
            return self._sized(open_image(source.read()), source, 0, b"")

    def picture(self, source: ImageSource) -> Picture:
        with _reading(source):
            image = open_image(data := source.read())
            digest = hashlib.blake2b(data + repr(sorted(source.options.items())).encode(), digest_size=8).digest()
            picture = self._sized(image, source, int.from_bytes(digest) >> 64 - KEY_BITS, data)
            as_rgb(image)  # Damage shows here, where the row is known, and not on a worker that others wait for.
            return picture

    def _sized(self, image: Any, source: ImageSource, key: int, data: bytes) -> Picture:
        (width, height), options, most = image.size, source.options, self._config.max_image_pixels
        if width * height > most:
            raise ValueError(f"it has {width} x {height} pixels, over data.max_image_pixels={most}")
        if image.getexif().get(_ORIENTATION) in _SIDEWAYS:
            width, height = height, width
        if (patch := self._config.image_patch_size or self._vision.patch_size) or options:
            unit = 2 * (patch or _USUAL_PATCH)
            width, height = options.get("resized_width", width), options.get("resized_height", height)
            largest = min(options.get("max_pixels", _MOST_UNITS * unit**2), most)
            least = min(options.get("min_pixels", _LEAST_UNITS * unit**2), largest)
            width, height = fitted(width, height, unit, least, largest)
        if (tokens := self._vision.tokens(width, height)) > MOST_TOKENS:
            raise ValueError(f"it would take {tokens:,} tokens, and the limit is {MOST_TOKENS:,}")
        return Picture(key, width, height, tokens, self._placeholder_id, data)


@contextmanager
def _reading(source: ImageSource) -> Iterator[None]:
    from PIL import Image, UnidentifiedImageError

    try:
        yield
    except UnidentifiedImageError:
        reason = f"it is damaged, or in none of the formats {', '.join(FORMATS)}"
    except Image.DecompressionBombError as error:
        reason = f"it is over data.max_image_pixels: {error}"
    except (OSError, SyntaxError, ValueError) as error:  # Pillow raises a SyntaxError for a damaged PNG.
        reason = getattr(error, "strerror", None) or str(error)
    else:
        return
    raise DataError(f"cannot use the image ({source.name}): {reason.rstrip('.')}.")
