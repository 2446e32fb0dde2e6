from typing import ClassVar

from hpo.families.adapter import Family, register_family
from hpo.families.parts import Experts


@register_family("qwen3_moe")
class Qwen3Moe(Family):
    """Qwen3-MoE has Qwen3's attention, and experts in the layers that its config does not keep dense."""

    attention_arguments = ("sliding_window",)
    query_key_norm = "per_head"
    defaults: ClassVar = {
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    }

    def experts(self, layer: int) -> Experts:
        get = self.config.get
        if layer in (get("mlp_only_layers") or ()) or (layer + 1) % (get("decoder_sparse_step") or 1):
            return Experts()
        number = get("num_local_experts") or get("num_experts") or 0  # transformers reads both names.
        return Experts(number, self.config["num_experts_per_tok"], self.config["moe_intermediate_size"])
