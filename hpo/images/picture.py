"""A picture as it travels through a run: still compressed, with the size at which the model gets it."""

import base64
import io
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from PIL.Image import Image

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")


@dataclass(frozen=True)
class Picture:
    """Rows that show the same picture hold equal ones. Each process that needs the pixels decodes them itself."""

    key: int  # A hash of the data and the size. The ids of the picture's tokens contain it.
    width: int
    height: int
    tokens: int
    placeholder_id: int  # The id that the model's own processor gives each of those tokens.
    data: bytes = field(repr=False, compare=False)

    def to_pil(self) -> "Image":
        """Return the picture in RGB, as the model's image processor gets it."""
        from PIL.Image import Resampling

        return as_rgb(open_image(self.data)).resize((self.width, self.height), Resampling.BICUBIC)

    def data_url(self) -> str:
        return f"data:image/{str(open_image(self.data).format).lower()};base64,{base64.b64encode(self.data).decode()}"

    def __deepcopy__(self, memo: Any) -> "Picture":
        return self


def open_image(data: bytes) -> "Image":
    from PIL import Image  # Imported late, so that a run on text needs no Pillow.

    return Image.open(io.BytesIO(data), formats=FORMATS)


def as_rgb(image: "Image") -> "Image":
    """Return what a viewer shows: the picture upright, and on white where it is transparent."""
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(image)
    if image.mode in ("I", "F"):
        raise ValueError("its pixels are 32-bit numbers, which have no fixed white. Save it with 8 or 16 bits")
    if image.mode.startswith("I;16"):  # `convert` would clip these at 255, which leaves nearly all of them white.
        image = image.convert("I").point(lambda value: value / 256).convert("L")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
