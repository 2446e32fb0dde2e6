from typing import ClassVar

from hpo.families.adapter import Family, register_family


@register_family("smollm3")
class SmolLM3(Family):
    """SmolLM3 has tied embeddings, and may have a sliding window in its layers without RoPE."""

    attention_arguments = ("sliding_window",)
    tied_by_default = True
    defaults: ClassVar = {"num_key_value_heads": 4}
