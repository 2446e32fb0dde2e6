from typing import ClassVar

from hpo.families.adapter import Family, register_family


@register_family("seed_oss")
class SeedOss(Family):
    """Seed-OSS is Llama with a separate setting for the bias on attention's output."""

    default_head_size = 128
    defaults: ClassVar = {"num_key_value_heads": 8, "attention_bias": True, "attention_out_bias": False}

    def has_bias(self, name: str) -> bool:
        return self.config["attention_out_bias"] if name.endswith("o_proj") else super().has_bias(name)
