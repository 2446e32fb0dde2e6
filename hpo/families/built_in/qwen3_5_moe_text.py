from collections.abc import Mapping
from typing import Any, ClassVar

from hpo.families import Experts, register_family
from hpo.families.built_in.qwen3_5_text import Qwen3_5Text
from hpo.families.built_in.qwen3_next import Qwen3Next


@register_family("qwen3_5_moe_text")
class Qwen3_5MoeText(Qwen3_5Text):
    """This form of Qwen3.5 has Qwen3-Next's mixture of experts in every layer."""

    recurrent_modules = ("Qwen3_5MoeGatedDeltaNet",)
    defaults: ClassVar[Mapping[str, Any]] = {**Qwen3Next.defaults, "num_experts": 256, "num_experts_per_tok": 8}

    def experts(self, layer: int) -> Experts:
        config = self.config
        return Experts(config["num_experts"], config["num_experts_per_tok"], config["moe_intermediate_size"])
