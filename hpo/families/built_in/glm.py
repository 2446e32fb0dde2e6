from typing import ClassVar

from hpo.families.adapter import Family, register_family


@register_family("glm")
class Glm(Family):
    """The first GLM-4 models fuse the MLP's two inputs, and have no bias on attention's output."""

    default_head_size = 128
    defaults: ClassVar = {"num_key_value_heads": 2, "attention_bias": True}

    def mlp_projections(self, width: int) -> dict[str, int]:
        return {"gate_up_proj": 2 * width}

    def has_bias(self, name: str) -> bool:
        return name.endswith(("q_proj", "k_proj", "v_proj")) and super().has_bias(name)
