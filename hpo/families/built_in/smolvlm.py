import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from hpo.families.vision import Tower, Vision, register_vision, siglip_parameters

_AROUND = "<fake_token_around_image>"
_VISION_DEFAULTS = {
    **{"hidden_size": 1152, "intermediate_size": 3072, "num_hidden_layers": 12},
    **{"image_size": 224, "patch_size": 32},
}


@register_vision("idefics3")
class Idefics3(Vision):
    """SmolVLM cuts a picture into square tiles, and shows all of it in one more. Its first models say `idefics3`."""

    language_model = "text_model"
    processor_class = "transformers.models.idefics3.image_processing_pil_idefics3:Idefics3ImageProcessorPil"
    placeholder = image_token = "<image>"
    refused_engines = ("sglang",)  # It has no model of this family, and its fallback tokenises the prompt again.
    language_defaults: ClassVar = {"num_attention_heads": 32}
    processor_defaults: ClassVar = {"size": {"longest_edge": 1456}, "max_image_size": {"longest_edge": 364}}

    @property
    def _vision(self) -> dict[str, Any]:
        return _VISION_DEFAULTS | self.config["vision_config"]

    @property
    def _patches_a_token(self) -> int:
        return self.config.get("scale_factor", 2) ** 2

    def why_not_supported(self) -> str | None:
        # The engines and the model's own processor give every tile the tokens of one of the tower's size.
        is_own = self.processor["max_image_size"]["longest_edge"] == self._vision["image_size"]
        return None if is_own else f"a max_image_size other than the tower's {self._vision['image_size']}"

    def layout(self, width: int, height: int) -> Sequence[str | int]:
        tokens = (self._vision["image_size"] // self._vision["patch_size"]) ** 2 // self._patches_a_token
        columns, rows = self._tiles(width, height)
        pieces: list[str | int] = []
        if columns * rows > 1:
            for row in range(1, rows + 1):
                for column in range(1, columns + 1):
                    pieces += [f"{_AROUND}<row_{row}_col_{column}>", tokens]
                pieces.append("\n")
            pieces.append("\n")
        return [*pieces, f"{_AROUND}<global-img>", tokens, _AROUND]

    def _tiles(self, width: int, height: int) -> tuple[int, int]:
        """Return the columns and rows. The longer side is scaled to `size`, and then up to a whole number of tiles."""
        if not self.processor.get("do_image_splitting", True):
            return 1, 1
        tile = self.processor["max_image_size"]["longest_edge"]
        if self.processor.get("do_resize", True):
            sides = _with_longer_side(width, height, self.processor["size"]["longest_edge"])
            width, height = (side if side == max(sides) else max(side + side % 2, 1) for side in sides)
        width, height = _with_longer_side(width, height, math.ceil(max(width, height) / tile) * tile)
        return math.ceil(width / tile), math.ceil(height / tile)

    def encode(self, model: Any, inputs: Mapping[str, Any]) -> Sequence[Any]:
        (tiles,) = inputs["pixel_values"]  # One picture's tiles have one size, so none is padded.
        return [model.connector(model.vision_model(pixel_values=tiles).last_hidden_state)]

    def tower(self) -> Tower:
        vision, patches = self._vision, self._patches_a_token
        count = siglip_parameters(vision) + patches * vision["hidden_size"] * self.language_config()["hidden_size"]
        return Tower(count, vision["num_hidden_layers"], vision["hidden_size"], vision["intermediate_size"], patches)


@register_vision("smolvlm")
class SmolVlm(Idefics3):
    processor_class = "transformers.models.smolvlm.image_processing_pil_smolvlm:SmolVLMImageProcessorPil"


def _with_longer_side(width: int, height: int, side: int) -> tuple[int, int]:
    aspect = width / height
    return (side, int(side / aspect)) if width >= height else (int(side * aspect), side)
