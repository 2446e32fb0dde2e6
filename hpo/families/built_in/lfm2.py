from collections.abc import Mapping
from typing import Any, ClassVar

from hpo.families import Block, Family, Heads, register_family


@register_family("lfm2")
class Lfm2(Family):
    """Most of LFM2's layers mix tokens by a short convolution between two gates, and have no other state."""

    recurrent_modules: ClassVar[tuple[str, ...]] = ("Lfm2ShortConv",)
    query_key_norm = "per_head"
    tied_by_default = True
    defaults: ClassVar[Mapping[str, Any]] = {
        "num_key_value_heads": 8,
        "conv_L_cache": 3,
        "intermediate_size": 12288,
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1.0,
        "block_multiple_of": 256,
    }

    def why_not_split(self, ulysses: int, ring: int) -> str | None:
        if ring > 1:
            return f"ring attention cannot carry the convolutions of a {self.config['model_type']} model"
        return None

    def heads(self, layer: int) -> Heads | None:
        if kinds := self.config.get("layer_types"):
            attends = kinds[layer] == "full_attention"
        else:
            attends = self.config.get("full_attn_idxs") is None or layer in self.config["full_attn_idxs"]
        return super().heads(layer) if attends else None

    def has_bias(self, name: str) -> bool:
        return name.startswith("conv.") and bool(self.config.get("conv_bias"))

    def mixer(self, layer: int) -> Block:
        if self.heads(layer):
            block = super().mixer(layer)
            linear = {name.replace(".o_proj", ".out_proj"): widths for name, widths in block.linear.items()}
            return Block(linear, block.parameters, block.activations)
        hidden, width = self.config["hidden_size"], self.config["conv_L_cache"]
        return Block(
            {"conv.in_proj": (hidden, 3 * hidden), "conv.out_proj": (hidden, hidden)},
            parameters=hidden * (width + self.has_bias("conv.conv")),
            activations=6 * hidden,
            tail=hidden * (width - 1),
        )

    def mlp(self, layer: int) -> Block:
        config = self.config
        width = config.get("block_ff_dim", config["intermediate_size"])  # Published configs use the first name.
        if config["block_auto_adjust_ff_dim"]:
            width = 2 * width // 3
            if (factor := config["block_ffn_dim_multiplier"]) is not None:
                width = int(factor * width)
                width += -width % config["block_multiple_of"]
        return self.dense_mlp("feed_forward", width)

    def dense_mlp(self, name: str, width: int) -> Block:
        hidden = self.config["hidden_size"]
        linear = {f"{name}.w1": (hidden, width), f"{name}.w3": (hidden, width), f"{name}.w2": (width, hidden)}
        return Block(linear, activations=4 * width)
