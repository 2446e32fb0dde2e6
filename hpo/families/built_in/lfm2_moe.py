from collections.abc import Mapping
from typing import Any, ClassVar

from hpo.families import Block, Experts, Family, register_family
from hpo.families.built_in.lfm2 import Lfm2


@register_family("lfm2_moe")
class Lfm2Moe(Lfm2):
    """LFM2-MoE has LFM2's convolutions, and experts in all but its first layers. Its routers' bias is a buffer."""

    recurrent_modules = ("Lfm2MoeShortConv",)
    defaults: ClassVar[Mapping[str, Any]] = {
        **Lfm2.defaults,
        "intermediate_size": 7168,
        "num_dense_layers": 2,
        "num_experts": 32,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1792,
    }

    def experts(self, layer: int) -> Experts:
        config = self.config
        if layer < config["num_dense_layers"]:
            return Experts()
        return Experts(config["num_experts"], config["num_experts_per_tok"], config["moe_intermediate_size"])

    def mlp(self, layer: int) -> Block:
        if self.experts(layer).number:
            return Family.mlp(self, layer)
        return self.dense_mlp("feed_forward", self.config["intermediate_size"])
