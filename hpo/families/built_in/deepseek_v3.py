from typing import ClassVar

from hpo.families.adapter import Family, register_family
from hpo.families.parts import Block, Experts, Heads


@register_family("deepseek_v3")
class DeepseekV3(Family):
    """DeepSeek-V3 expands its heads from narrow latents, and has routed and shared experts after its first layers."""

    float32_modules = ("DeepseekV3TopkRouter",)
    defaults: ClassVar = {
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "first_k_dense_replace": 3,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 2048,
    }

    def heads(self, layer: int) -> Heads:
        # The config's `head_dim` is only the rotated part of a key.
        config, number = self.config, self.config["num_attention_heads"]
        return Heads(number, number, config["qk_nope_head_dim"] + config["qk_rope_head_dim"], config["v_head_dim"])

    def has_bias(self, name: str) -> bool:
        return name.endswith(("q_a_proj", "kv_a_proj_with_mqa", "o_proj")) and super().has_bias(name)

    def experts(self, layer: int) -> Experts:
        config = self.config
        if layer < config["first_k_dense_replace"]:
            return Experts()
        number = config.get("num_local_experts") or config["n_routed_experts"]  # transformers reads both names.
        return Experts(number, config["num_experts_per_tok"], config["moe_intermediate_size"])

    def mixer(self, layer: int) -> Block:
        config, heads, hidden = self.config, self.heads(layer), self.config["hidden_size"]
        query_rank, key_rank = config["q_lora_rank"] or 0, config["kv_lora_rank"]
        queries, values = heads.queries * heads.key_size, heads.keys * heads.value_size
        expanded = heads.keys * config["qk_nope_head_dim"] + values
        if query_rank:
            linear = {"self_attn.q_a_proj": (hidden, query_rank), "self_attn.q_b_proj": (query_rank, queries)}
        else:
            linear = {"self_attn.q_proj": (hidden, queries)}
        linear |= {
            "self_attn.kv_a_proj_with_mqa": (hidden, key_rank + config["qk_rope_head_dim"]),
            "self_attn.kv_b_proj": (key_rank, expanded),
            "self_attn.o_proj": (values, hidden),
        }
        latents = query_rank + key_rank  # Each has a norm.
        return Block(linear, latents, activations=2 * latents + 2 * queries + expanded + values)

    def mlp(self, layer: int) -> Block:
        shared = self.config["n_shared_experts"] * self.experts(layer).width
        return super().mlp(layer) + (self.dense_mlp("mlp.shared_experts", shared) if shared else Block())
