from collections.abc import Mapping
from typing import Any, ClassVar

from hpo.families.adapter import Family, register_family
from hpo.families.parts import Block, Experts, Heads


@register_family("gemma4_text")
class Gemma4Text(Family):
    """Gemma 4's text model has wider heads in its full layers, and its last layers may reuse earlier keys and values.

    A layer may also have experts beside its dense MLP, and an embedding of the token that is its own.
    """

    attention_arguments = ("sliding_window",)
    norms_per_layer = 4
    tied_by_default = True
    defaults: ClassVar = {
        "head_dim": 256,
        "global_head_dim": 512,
        "num_key_value_heads": 4,
        "num_kv_shared_layers": 0,
        "hidden_size_per_layer_input": 256,
        "vocab_size_per_layer_input": 262144,
    }

    def logit_softcap(self) -> float | None:
        return self.config.get("final_logit_softcapping")

    def heads(self, layer: int) -> Heads:
        own = {**self.config, **self._settings_of(layer)}
        has_own_keys = layer < own["num_hidden_layers"] - own["num_kv_shared_layers"]
        size = own["head_dim"]
        return Heads(own["num_attention_heads"], own["num_key_value_heads"], size, size, has_own_keys)

    def has_bias(self, name: str) -> bool:
        return name.startswith("self_attn") and super().has_bias(name)

    def experts(self, layer: int) -> Experts:
        config = self.config
        if not config.get("enable_moe_block"):
            return Experts()
        return Experts(config["num_experts"], config["top_k_experts"], config["moe_intermediate_size"])

    def mixer(self, layer: int) -> Block:
        heads, hidden = self.heads(layer), self.config["hidden_size"]
        queries, keys = heads.queries * heads.key_size, heads.keys * heads.key_size
        block = Block({"self_attn.q_proj": (hidden, queries), "self_attn.o_proj": (queries, hidden)})
        block += Block(parameters=heads.key_size, activations=3 * queries)  # Queries and keys have a norm each.
        if heads.has_own_keys:
            block += Block({"self_attn.k_proj": (hidden, keys)}, heads.key_size, activations=4 * keys)
            if not (self.config.get("attention_k_eq_v") and self._is_full(layer)):
                block += Block({"self_attn.v_proj": (hidden, keys)})
        return block

    def mlp(self, layer: int) -> Block:
        config, hidden = self.config, self.config["hidden_size"]
        is_doubled = config.get("use_double_wide_mlp") and not self.heads(layer).has_own_keys
        block = self.dense_mlp("mlp", config["intermediate_size"] * (2 if is_doubled else 1))
        if (experts := self.experts(layer)).number:
            # Each expert has a scale besides its matrices. Three norms and the router's scale come with them.
            parameters = experts.number * (3 * hidden * experts.width + 1) + 4 * hidden
            activations = experts.per_token * (4 * experts.width + 2 * hidden) + 5 * hidden
            block += Block({"router.proj": (hidden, experts.number)}, parameters, activations)
        if width := config["hidden_size_per_layer_input"]:
            linear = {"per_layer_input_gate": (hidden, width), "per_layer_projection": (width, hidden)}
            block += Block(linear, parameters=hidden, activations=4 * width + 2 * hidden)
        return block

    def outside_layers(self) -> Block:
        config = self.config
        if not (width := config["hidden_size_per_layer_input"]):
            return Block()
        of_all_layers = width * config["num_hidden_layers"]
        embedding_and_norm = config["vocab_size_per_layer_input"] * of_all_layers + width
        return Block({"per_layer_model_projection": (config["hidden_size"], of_all_layers)}, embedding_and_norm)

    def _is_full(self, layer: int) -> bool:
        if layer == self.config["num_hidden_layers"] - 1:  # transformers sees to this, whatever the config says.
            return True
        kinds = self.config.get("layer_types")
        return kinds[layer] == "full_attention" if kinds else layer % 6 == 5

    def _settings_of(self, layer: int) -> Mapping[str, Any]:
        """Return the settings that differ in this layer. transformers saves them by layer, and Google by kind."""
        config = self.config
        if "per_layer_config" in config:
            return {int(number): own for number, own in (config["per_layer_config"] or {}).items()}.get(layer, {})
        if not self._is_full(layer):
            return {}
        key_heads = config.get("attention_k_eq_v") and config.get("num_global_key_value_heads")
        return {
            "head_dim": config["global_head_dim"],
            "num_key_value_heads": key_heads or config["num_key_value_heads"],
        }
