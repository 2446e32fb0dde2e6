from collections.abc import Mapping
from typing import Any, ClassVar

from hpo.families import Block, Experts, Family, Heads, register_family


@register_family("qwen3_next")
class Qwen3Next(Family):
    """Most of Qwen3-Next's layers are gated delta nets. The others gate their attention's output.

    Its mixtures of experts each have one shared expert, behind a gate of its own.
    """

    recurrent_modules: ClassVar[tuple[str, ...]] = ("Qwen3NextGatedDeltaNet",)
    query_key_norm = "per_head"
    default_head_size = 256
    defaults: ClassVar[Mapping[str, Any]] = {
        "full_attention_interval": 4,
        "num_key_value_heads": 2,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    }

    def why_not_split(self, ulysses: int, ring: int) -> str | None:
        if ring > 1:
            return f"ring attention cannot carry the recurrent state of a {self.config['model_type']} model"
        if (heads := self.config["linear_num_value_heads"]) % ulysses:
            return f"{ulysses} ranks cannot divide the {heads} value heads of the model's recurrent layers"
        return None

    def heads(self, layer: int) -> Heads | None:
        if kinds := self.config.get("layer_types"):
            attends = kinds[layer] == "full_attention"
        else:
            attends = (layer + 1) % self.config["full_attention_interval"] == 0
        return super().heads(layer) if attends else None

    def attention_projections(self, queries: int, keys: int) -> dict[str, int]:
        return {"q_proj": 2 * queries, "k_proj": keys, "v_proj": keys}  # Half of q_proj's output is the gate.

    def delta_net_projections(self, channels: int, values: int, heads: int) -> dict[str, int]:
        """Return the output width of each linear layer before the convolution and the delta rule."""
        return {"in_proj_qkvz": channels + values, "in_proj_ba": 2 * heads}

    def has_bias(self, name: str) -> bool:
        return name.startswith("self_attn") and bool(self.config.get("attention_bias"))

    def mixer(self, layer: int) -> Block:
        config, hidden = self.config, self.config["hidden_size"]
        if attention := self.heads(layer):
            return super().mixer(layer) + Block(activations=2 * attention.queries * attention.value_size)
        heads, width = config["linear_num_value_heads"], config["linear_conv_kernel_dim"]
        key_size, value_size = config["linear_key_head_dim"], config["linear_value_head_dim"]
        values = heads * value_size
        channels = 2 * config["linear_num_key_heads"] * key_size + values
        linear = {name: (hidden, out) for name, out in self.delta_net_projections(channels, values, heads).items()}
        return Block(
            {f"linear_attn.{name}": widths for name, widths in (linear | {"out_proj": (values, hidden)}).items()},
            parameters=channels * width + 2 * heads + value_size,  # The convolution, A_log, dt_bias and the norm.
            # The convolution and its activation keep their inputs. The delta rule keeps its own and a chunk's worth of
            # scores for each head. The gated norm works in float32, so its five tensors count twice.
            activations=2 * channels + heads * (2 * key_size + value_size + 64) + 12 * values,
            state=heads * key_size * value_size,
            tail=channels * (width - 1),
            # Each step's operands: scaled copies of the inputs, tables over a chunk, and the chunk's first state.
            unfused=heads * (7 * key_size + 3 * value_size + 6 * 64 + key_size * value_size // 64),
        )

    def experts(self, layer: int) -> Experts:
        config = self.config
        if layer in (config.get("mlp_only_layers") or ()) or (layer + 1) % (config.get("decoder_sparse_step") or 1):
            return Experts()
        return Experts(config["num_experts"], config["num_experts_per_tok"], config["moe_intermediate_size"])

    def mlp(self, layer: int) -> Block:
        if not self.experts(layer).number:
            return super().mlp(layer)
        shared = self.dense_mlp("mlp.shared_expert", self.config["shared_expert_intermediate_size"])
        hidden = self.config["hidden_size"]
        return super().mlp(layer) + shared + Block({"mlp.shared_expert_gate": (hidden, 1)}, activations=hidden)
