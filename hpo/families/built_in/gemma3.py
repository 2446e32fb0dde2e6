import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from hpo.families.vision import Tower, Vision, register_vision, siglip_parameters


@register_vision("gemma3")
class Gemma3Vision(Vision):
    """Gemma 3 scales every picture to one square, whose tokens all see each other."""

    is_optional = True
    processor_class = "transformers.models.gemma3.image_processing_pil_gemma3:Gemma3ImageProcessorPil"
    placeholder, image_token = "<start_of_image>", "<image_soft_token>"
    attends_both_ways = True
    language_defaults: ClassVar = {"vocab_size": 262_208, "num_attention_heads": 8}

    def why_not_packed(self) -> str | None:
        is_capped = self.language_config().get("final_logit_softcapping")
        return "it sets final_logit_softcapping, which only Gemma 3's text model applies" if is_capped else None

    def why_not_supported(self) -> str | None:
        return "do_pan_and_scan" if self.processor.get("do_pan_and_scan") else None

    @property
    def _tokens(self) -> int:
        return self.config.get("mm_tokens_per_image", 256)

    def layout(self, width: int, height: int) -> Sequence[str | int]:
        return [f"\n\n{self.placeholder}", self._tokens, "<end_of_image>\n\n"]

    def encode(self, model: Any, inputs: Mapping[str, Any]) -> Sequence[Any]:
        return [model.get_image_features(inputs["pixel_values"], return_dict=True).pooler_output]

    def as_published(self, name: str, weight: Any) -> tuple[str, Any]:
        return re.sub(r"^vision_tower\.(?!vision_model\.)", "vision_tower.vision_model.", name), weight

    def tower(self) -> Tower:
        vision = self.config["vision_config"]
        hidden, patches = vision["hidden_size"], (vision["image_size"] // vision["patch_size"]) ** 2
        count = siglip_parameters(vision) + hidden * (self.language_config()["hidden_size"] + 1)
        return Tower(count, vision["num_hidden_layers"], hidden, vision["intermediate_size"], patches // self._tokens)
