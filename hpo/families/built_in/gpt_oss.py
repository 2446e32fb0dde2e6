from typing import ClassVar

from hpo.families.adapter import Family, register_family
from hpo.families.parts import Block, Experts


@register_family("gpt_oss")
class GptOss(Family):
    """gpt-oss has a sink for each attention head, and experts with biases in every layer."""

    attention_arguments = ("sliding_window", "s_aux")
    default_head_size = 64
    defaults: ClassVar = {
        "num_key_value_heads": 8,
        "attention_bias": True,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
    }

    def experts(self, layer: int) -> Experts:
        config = self.config
        number = config.get("num_experts") or config["num_local_experts"]  # transformers reads both names.
        return Experts(number, config["num_experts_per_tok"], config["intermediate_size"])

    def mixer(self, layer: int) -> Block:
        return super().mixer(layer) + Block(parameters=self.config["num_attention_heads"])

    def mlp(self, layer: int) -> Block:
        experts = self.experts(layer)
        biases = 2 * experts.width + self.config["hidden_size"] + 1  # Those of the three matrices and of the router.
        clamped = experts.per_token * 3 * experts.width  # The activation clamps and shifts the gate and its partner.
        return super().mlp(layer) + Block(parameters=experts.number * biases, activations=clamped)
