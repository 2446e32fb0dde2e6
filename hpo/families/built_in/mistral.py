from typing import ClassVar

from hpo.families.adapter import Family, register_family


@register_family("mistral")
class Mistral(Family):
    """Mistral is Llama with a sliding window."""

    attention_arguments = ("sliding_window",)
    defaults: ClassVar = {"num_key_value_heads": 8}
