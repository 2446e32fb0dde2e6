"""Tiny models in the forms in which the newer families are published, and wide enough for the engines' kernels."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from hpo.models.loading import stored_tensors
from tests.support import tiny

_SIZES = {
    **{"vocab_size": tiny.VOCABULARY, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "max_position_embeddings": 1024},
    **{"bos_token_id": tiny.BOS, "eos_token_id": tiny.END, "pad_token_id": tiny.END, "initializer_range": 0.08},
}
_WINDOWS = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
_DELTA = {
    **{"layer_types": ["linear_attention", "full_attention"], "full_attention_interval": 2},
    **{
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
    },
}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_QWEN_EXPERTS = _EXPERTS | {"shared_expert_intermediate_size": 64}
_BIASED_EXPERTS = {
    **{"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "n_shared_experts": 1},
    **{"n_group": 2, "topk_group": 1, "first_k_dense_replace": 1, "num_nextn_predict_layers": 1},
}
_LATENT = {"q_lora_rank": 64, "kv_lora_rank": 512, "qk_nope_head_dim": 32, "qk_rope_head_dim": 64, "v_head_dim": 32}
_YARN = {
    "rope_type": "yarn",
    "factor": 4.0,
    "original_max_position_embeddings": 256,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
# Published configs have some keys that only the engines read.
_DEEPSEEK = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1, "rope_scaling": _YARN}
_GEMMA2 = {"hidden_act": "gelu_pytorch_tanh", "query_pre_attn_scalar": 32, "final_logit_softcapping": 5.0}
_CONVOLUTIONS = {"layer_types": ["conv", "full_attention"]}
_GEMMA4 = _WINDOWS | {"global_head_dim": 64, "final_logit_softcapping": 5.0, "vocab_size_per_layer_input": 260}
_SHARED_KEYS = {"num_hidden_layers": 4, "layer_types": _WINDOWS["layer_types"] * 2, "num_kv_shared_layers": 2}
_GEMMA4_EXPERTS = {
    **{"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64},
    **{"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0},
}
PUBLISHED = {
    "qwen3_5": ("qwen3_5", _DELTA | {"rope_parameters": _MROPE, "tie_word_embeddings": True}),
    "qwen3_5_moe": ("qwen3_5_moe", _DELTA | _QWEN_EXPERTS | {"rope_parameters": _MROPE, "mtp_num_hidden_layers": 1}),
    "qwen3_next": ("qwen3_next", _DELTA | _QWEN_EXPERTS),
    "lfm2": ("lfm2", _CONVOLUTIONS | {"block_dim": 128, "conv_dim": 128, "block_ff_dim": 192, "block_multiple_of": 32}),
    "lfm2_moe": ("lfm2_moe", _CONVOLUTIONS | _EXPERTS | {"num_dense_layers": 1}),
    "gpt_oss": ("gpt_oss", _WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64}),
    "gemma2": ("gemma2", _WINDOWS | _GEMMA2),
    "gemma4": ("gemma4", _GEMMA4 | _SHARED_KEYS | {"hidden_size_per_layer_input": 32}),
    "gemma4_moe": ("gemma4", _GEMMA4 | _GEMMA4_EXPERTS),
    "glm4": ("glm4", {}),
    "glm4_moe": ("glm4_moe", _BIASED_EXPERTS | {"attention_bias": True, "use_qk_norm": True}),
    "deepseek_v3": ("deepseek_v3", _BIASED_EXPERTS | _LATENT | _DEEPSEEK | {"num_key_value_heads": 4, "head_dim": 64}),
    "granite": ("granite", {"logits_scaling": 2.0, "embedding_multiplier": 3.0, "attention_multiplier": 0.1}),
    "seed_oss": ("seed_oss", {}),
}
_QWEN_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 1, "out_hidden_size": 128}
_TOWERS = {
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), _QWEN_TOWER | {"patch_size": 2, "num_position_embeddings": 16}),
    "gemma4": {
        **{"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1},
        **{"num_key_value_heads": 1, "head_dim": 32, "patch_size": 2, "position_embedding_size": 16},
    },
}
MULTIMODAL = [name for name, (model_type, _) in PUBLISHED.items() if model_type in _TOWERS]


def save_published(name, tokenizer, folder, seed=0):
    """Save a random model in which no tensor, be it a norm's weight or a buffer, has its initial value."""
    model_type, settings = PUBLISHED[name]
    settings, loader = json.loads(json.dumps(_SIZES | settings)), AutoModelForCausalLM
    if model_type in _TOWERS:
        is_tied = AutoConfig.for_model(f"{model_type}_text", **settings).tie_word_embeddings
        settings = {"text_config": settings, "vision_config": _TOWERS[model_type], "tie_word_embeddings": is_tied}
        loader = AutoModelForImageTextToText
    torch.manual_seed(seed)
    model = loader.from_config(AutoConfig.for_model(model_type, **settings))
    for tensor in stored_tensors(model).values():
        tensor.detach().add_(torch.randn_like(tensor), alpha=0.02 if tensor.ndim > 1 else 0.1)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if model_type in _TOWERS:
        (folder / "preprocessor_config.json").write_text('{"patch_size": 2}')
    return folder


def rewrite(folder, change_weights=dict, **settings):
    """Change a saved model's tensors by a function, and its config.json by these settings."""
    weights = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    save_file(change_weights(weights), folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | settings))
    return folder
