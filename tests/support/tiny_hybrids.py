"""Settings for tiny hybrid models, each with a recurrent layer and then an attention layer."""

import torch

_DELTA_NET = {
    "full_attention_interval": 2,
    "partial_rotary_factor": 0.5,
    # All four differ, so that no size can stand in for another.
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 3, "moe_intermediate_size": 16}
_SHARED_EXPERT = {"shared_expert_intermediate_size": 24}
HYBRID_MODELS = {
    "qwen3_5_text": ("qwen3_5_text", _DELTA_NET),
    "qwen3_5_moe_text": ("qwen3_5_moe_text", _DELTA_NET | _EXPERTS | _SHARED_EXPERT),
    "qwen3_next": ("qwen3_next", _DELTA_NET | _EXPERTS | _SHARED_EXPERT | {"mlp_only_layers": [0]}),
    "lfm2": ("lfm2", {"full_attn_idxs": [1], "conv_bias": True, "block_multiple_of": 12}),
    "lfm2_moe": ("lfm2_moe", _EXPERTS | {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1}),
}


@torch.no_grad()
def make_states_last(model):
    """Slow down the decay of a new model's delta nets, and return the model. Other models are left as they are.

    No setting does this. transformers draws rates under which a state is gone after a token or two, which hides leaks.
    """
    for name, weight in model.named_parameters():
        if name.endswith(".A_log"):
            weight.copy_(torch.linspace(-5, -1, len(weight)))  # The heads forget within 2 to 100 tokens.
    return model
