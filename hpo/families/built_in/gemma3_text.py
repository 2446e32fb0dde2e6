from typing import ClassVar

from hpo.families.adapter import Family, register_family


@register_family("gemma3_text")
class Gemma3Text(Family):
    """Gemma 3's text model has a norm both before and after its attention and its MLP."""

    attention_arguments = ("sliding_window",)
    norms_per_layer = 4
    query_key_norm = "per_head"
    tied_by_default = True
    default_head_size = 256
    defaults: ClassVar = {"num_key_value_heads": 4}

    def logit_softcap(self) -> float | None:
        return self.config.get("final_logit_softcapping")
