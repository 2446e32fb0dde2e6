from hpo.families.adapter import Family, register_family
from hpo.families.parts import Experts


@register_family("qwen3_moe")
class Qwen3Moe(Family):
    """Qwen3-MoE has Qwen3's attention, and experts in the layers that its config does not keep dense."""

    attention_arguments = ("sliding_window",)
    query_key_norm = "per_head"

    def experts(self, layer: int) -> Experts:
        get = self.config.get
        if layer in (get("mlp_only_layers") or ()) or (layer + 1) % (get("decoder_sparse_step") or 1):
            return Experts()
        number = get("num_local_experts") or get("num_experts") or 0  # transformers reads both names.
        width = get("moe_intermediate_size") or self.config["intermediate_size"]
        return Experts(number, get("num_experts_per_tok", 1), width)
