"""Qwen2.5-VL, Qwen3-VL and Qwen3.5 keep each picture's shape, and give a token to every 2 x 2 patches."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from hpo.families.adapter import register_family
from hpo.families.built_in.qwen2 import Qwen2
from hpo.families.built_in.qwen3 import Qwen3
from hpo.families.built_in.qwen3_moe import Qwen3Moe
from hpo.families.vision import Tower, Vision, register_vision, vit_layer_parameters
from hpo.images.sizes import fitted

register_family("qwen2_5_vl_text")(Qwen2)
register_family("qwen3_vl_text")(Qwen3)
register_family("qwen3_vl_moe_text")(Qwen3Moe)


class _QwenVision(Vision):
    processor_class = "transformers.models.qwen2_vl.image_processing_pil_qwen2_vl:Qwen2VLImageProcessorPil"
    placeholder = image_token = "<|image_pad|>"
    template_margin = 1
    has_grid_positions = True
    processor_defaults: ClassVar = {
        "patch_size": 14,
        "merge_size": 2,
        "size": {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280},
    }

    @property
    def patch_size(self) -> int:
        return self.processor["patch_size"]

    def layout(self, width: int, height: int) -> Sequence[str | int]:
        columns, rows = self._grid(width, height)
        return [columns * rows]

    def columns(self, width: int, height: int) -> int:
        return self._grid(width, height)[0]

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        settings, unit = self.processor, self.patch_size * self.processor["merge_size"]
        if settings.get("do_resize", True):
            least = settings.get("min_pixels") or settings["size"]["shortest_edge"]  # Despite its name, an area.
            most = settings.get("max_pixels") or settings["size"]["longest_edge"]
            width, height = fitted(width, height, unit, least, most)
        return width // unit, height // unit

    def encode(self, model: Any, inputs: Mapping[str, Any]) -> Sequence[Any]:
        output = model.visual(inputs["pixel_values"], grid_thw=inputs["image_grid_thw"], return_dict=True)
        return [output.pooler_output, *output.get("deepstack_features", ())]

    def _tower(self, outside: int, a_layer: int, mergers: int) -> Tower:
        vision = self.config["vision_config"]
        hidden, patches = vision["hidden_size"], vision.get("spatial_merge_size", 2) ** 2
        embedding = 3 * vision.get("temporal_patch_size", 2) * vision["patch_size"] ** 2 * hidden
        a_merger = (patches * hidden + 1) * (patches * hidden + vision["out_hidden_size"])
        count = embedding + outside + vision["depth"] * a_layer + mergers * a_merger
        return Tower(count, vision["depth"], hidden, vision["intermediate_size"], patches)


@register_vision("qwen2_5_vl")
class Qwen2_5Vl(_QwenVision):
    def language_config(self) -> dict[str, Any]:
        if self.config.get("text_config"):
            return super().language_config()
        # The published files have the language model's settings at the top.
        return {**self.config, "model_type": "qwen2_5_vl_text"}

    def tower(self) -> Tower:
        hidden, width = (self.config["vision_config"][name] for name in ("hidden_size", "intermediate_size"))
        a_layer = 4 * hidden * (hidden + 1) + 3 * hidden * width + 2 * width + 3 * hidden
        return self._tower(hidden, a_layer, mergers=1)


@register_vision("qwen3_vl")
class Qwen3Vl(_QwenVision):
    """Qwen3-VL also adds features from within its tower to the outputs of its first few layers (DeepStack)."""

    def deeper_arguments(self, is_image: Any, features: Sequence[Any]) -> dict[str, Any]:
        return {"visual_pos_masks": is_image, "deepstack_visual_embeds": features} if features else {}

    @property
    def _deeper_features(self) -> int:
        return len(self.config["vision_config"].get("deepstack_visual_indexes", (8, 16, 24)))

    def tower(self) -> Tower:
        vision, deeper = self.config["vision_config"], self._deeper_features
        hidden, patches = vision["hidden_size"], vision.get("spatial_merge_size", 2) ** 2
        outside = (1 + vision["num_position_embeddings"] + 2 + 2 * deeper * patches) * hidden  # A bias, and the norms.
        return self._tower(outside, vit_layer_parameters(hidden, vision["intermediate_size"]), 1 + deeper)


@register_vision("qwen3_vl_moe")
class Qwen3VlMoe(Qwen3Vl):
    def as_published(self, name: str, weight: Any) -> tuple[str, Any]:
        return name, weight.mT.contiguous() if ".experts." in name else weight


@register_vision("qwen3_5")
@register_vision("qwen3_5_moe")
class Qwen3_5Vision(Qwen3Vl):
    """Qwen3.5 has Qwen3-VL's tower, without DeepStack."""

    is_optional = True

    @property
    def _deeper_features(self) -> int:
        return 0
