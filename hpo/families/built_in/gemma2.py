from typing import ClassVar

from hpo.families.adapter import Family, register_family


@register_family("gemma2")
class Gemma2(Family):
    """Gemma 2 puts a soft cap on its attention scores, and another on its logits."""

    attention_arguments = ("sliding_window", "softcap")
    norms_per_layer = 4
    tied_by_default = True
    default_head_size = 256
    defaults: ClassVar = {"num_key_value_heads": 4, "final_logit_softcapping": 30.0}

    def logit_softcap(self) -> float | None:
        return self.config["final_logit_softcapping"]
