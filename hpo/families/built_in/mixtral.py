from typing import ClassVar

from hpo.families.adapter import Family, register_family
from hpo.families.parts import Experts


@register_family("mixtral")
class Mixtral(Family):
    """Mixtral is Mistral with experts in every layer."""

    attention_arguments = ("sliding_window",)
    defaults: ClassVar = {"num_key_value_heads": 8, "num_local_experts": 8, "num_experts_per_tok": 2}

    def experts(self, layer: int) -> Experts:
        config = self.config
        number = config.get("num_experts") or config["num_local_experts"]  # transformers reads both names.
        return Experts(number, config["num_experts_per_tok"], config["intermediate_size"])
