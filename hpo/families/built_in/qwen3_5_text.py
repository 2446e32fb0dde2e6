from collections.abc import Mapping
from typing import Any, ClassVar

from hpo.families import Family, register_family
from hpo.families.built_in.qwen3_next import Qwen3Next


@register_family("qwen3_5_text")
class Qwen3_5Text(Qwen3Next):
    """Qwen3.5 has Qwen3-Next's layers, with four projections into each delta net. This is its dense form."""

    recurrent_modules: ClassVar[tuple[str, ...]] = ("Qwen3_5GatedDeltaNet",)
    defaults: ClassVar[Mapping[str, Any]] = {**Qwen3Next.defaults, "num_key_value_heads": 4}

    def delta_net_projections(self, channels: int, values: int, heads: int) -> dict[str, int]:
        return {"in_proj_qkv": channels, "in_proj_z": values, "in_proj_b": heads, "in_proj_a": heads}

    experts = Family.experts  # It is dense.
