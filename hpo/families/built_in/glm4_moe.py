from typing import ClassVar

from hpo.families.adapter import Family, register_family
from hpo.families.parts import Block, Experts


@register_family("glm4_moe")
class Glm4Moe(Family):
    """GLM-4.5 and its successors have routed and shared experts after their first layers."""

    float32_modules = ("Glm4MoeTopkRouter",)
    defaults: ClassVar = {
        "num_key_value_heads": 8,
        "first_k_dense_replace": 1,
        "n_routed_experts": 128,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 1408,
    }

    def has_bias(self, name: str) -> bool:
        return name.endswith(("q_proj", "k_proj", "v_proj")) and super().has_bias(name)

    def experts(self, layer: int) -> Experts:
        config = self.config
        if layer < config["first_k_dense_replace"]:
            return Experts()
        number = config.get("num_local_experts") or config["n_routed_experts"]  # transformers reads both names.
        return Experts(number, config["num_experts_per_tok"], config["moe_intermediate_size"])

    def mixer(self, layer: int) -> Block:
        if not (self.config.get("use_qk_norm") and (heads := self.heads(layer))):
            return super().mixer(layer)
        norms = Block(parameters=2 * heads.key_size, activations=(heads.queries + heads.keys) * heads.key_size)
        return super().mixer(layer) + norms

    def mlp(self, layer: int) -> Block:
        shared = self.config["n_shared_experts"] * self.experts(layer).width
        return super().mlp(layer) + (self.dense_mlp("mlp.shared_experts", shared) if shared else Block())
