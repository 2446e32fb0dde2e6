"""A byte-level tokenizer and tiny random models, most of which have two layers."""

import copy

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    BertTokenizer,
    PreTrainedTokenizerFast,
)

from tests.support.tiny_hybrids import HYBRID_MODELS, make_states_last

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% if note is defined %}{{ note }}{% endif %}{% endif %}"
)
BOS, START, END, VOCABULARY = 257, 258, 259, 260
WINDOW = 6  # Shorter than the tests' prompts and than their longest responses.

_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 1024,
    "initializer_range": 0.15,  # Large enough that attention is far from uniform, and a wrong mask shows.
    "bos_token_id": BOS,
    "eos_token_id": END,
    "pad_token_id": END,
}
_MIXED_LAYERS = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_SOFT_CAPS = {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 1, "final_logit_softcapping": 2.0}
# One dense layer, and then shared experts beside routed ones, of which a token may use the best two groups.
_GROUPED_EXPERTS = {
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "n_shared_experts": 2,
    "moe_intermediate_size": 16,
    "routed_scaling_factor": 1.5,
}
_LATENT_ATTENTION = {
    "num_key_value_heads": 4,
    "q_lora_rank": 24,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 8,
    "v_head_dim": 8,
}
# Gemma 4 does not scale its scores down. With random weights and the usual epsilon, it magnifies rounding tenfold.
_GEMMA4 = _MIXED_LAYERS | {"global_head_dim": 16, "final_logit_softcapping": 2.0, "rms_norm_eps": 1.0}
# The last two layers reuse the keys and values of the first two, and each layer has an embedding of its own.
_GEMMA4_DENSE = _GEMMA4 | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": VOCABULARY,
}
_GEMMA4_EXPERTS = _GEMMA4 | {
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 16,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "hidden_size_per_layer_input": 0,
    "use_bidirectional_attention": "vision",
}
_MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.6,
    "residual_multiplier": 0.4,
    "logits_scaling": 2.0,
}
# Each built-in family needs an entry, whose settings turn its special features on.
PACKED_MODELS = {
    "llama": ("llama", {"tie_word_embeddings": True, "attention_dropout": 0.5}),
    "qwen2": ("qwen2", {"use_sliding_window": True, **_MIXED_LAYERS}),
    "qwen3": ("qwen3", {}),
    "qwen3_moe": ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 3, "moe_intermediate_size": 16}),
    "mistral": ("mistral", {"sliding_window": WINDOW}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "router_jitter_noise": 0.5, "sliding_window": WINDOW}),
    "gemma": ("gemma", {}),
    "gemma3_text": ("gemma3_text", _MIXED_LAYERS),
    "olmo2": ("olmo2", {}),
    "phi3": ("phi3", {"resid_pdrop": 0.5, "sliding_window": WINDOW}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
    "gemma2": ("gemma2", _SOFT_CAPS | _MIXED_LAYERS),
    "gemma4_text": ("gemma4_text", _GEMMA4_DENSE),
    "gemma4_experts": ("gemma4_text", _GEMMA4_EXPERTS),
    "gpt_oss": ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2, **_MIXED_LAYERS}),
    "glm": ("glm", {}),
    "glm4": ("glm4", {}),
    "glm4_moe": ("glm4_moe", _GROUPED_EXPERTS | {"use_qk_norm": True, "attention_bias": True}),
    "deepseek_v3": ("deepseek_v3", _GROUPED_EXPERTS | _LATENT_ATTENTION),
    "granite": ("granite", _MULTIPLIERS),
    "seed_oss": ("seed_oss", {}),
    **HYBRID_MODELS,
}
TEXT_FAMILIES = sorted({family for family, _ in PACKED_MODELS.values()})  # The others come only with a vision tower.
PLAIN_MODELS = {
    "gpt2": ("gpt2", {"num_key_value_heads": 4}),
    "soft_cap": ("vaultgemma", _SOFT_CAPS | _MIXED_LAYERS),
    "sinks": ("granite_swa", _MIXED_LAYERS),
    "recurrent": ("jamba", {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "mamba_d_state": 4}),
    "mamba": ("mamba", {"state_size": 4}),
    "dynamic_rope": ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}),
}
MODELS = PACKED_MODELS | PLAIN_MODELS
# transformers starts these tensors at or near a constant, which would hide a path that loses them or rounds them.
_RANGES = {
    "sinks": (-1.0, 3.0),
    "e_score_correction_bias": (-0.3, 0.3),
    "expert_bias": (-0.3, 0.3),
    "_proj_bias": (-0.3, 0.3),
    "layer_scalar": (0.5, 1.5),
    "router.scale": (0.5, 1.5),
    "per_expert_scale": (0.5, 1.5),
}


def make_tokenizer(template=CHATML, adds_bos=False, reverse=False):
    """Every byte is a token, and so is `ab`. The pad token is the end token."""
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet(), reverse=reverse), "ab"]
    vocabulary = {symbol: number for number, symbol in enumerate(symbols)}
    core = Tokenizer(models.BPE(vocabulary, [("a", "b")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<s>", "<|im_start|>", "<|im_end|>"])
    if adds_bos:
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    special = {"bos_token": "<s>", "eos_token": "<|im_end|>", "pad_token": "<|im_end|>"}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **special)


def save_model(name, tokenizer, folder, loader=AutoModelForCausalLM, **changes):
    family, settings = MODELS[name]
    return save_family(family, tokenizer, folder, loader, **settings | changes)


def save_family(model_type, tokenizer, folder, loader=AutoModelForCausalLM, **settings):
    """Save a random two-layer model of any family that transformers knows."""
    torch.manual_seed(0)
    model = loader.from_config(AutoConfig.for_model(model_type, **copy.deepcopy(_SIZES | settings)))
    for name, tensor in model.state_dict().items():
        for ending, bounds in _RANGES.items():
            if name.endswith(ending):
                tensor.uniform_(*bounds)
    if model_type in HYBRID_MODELS:
        make_states_last(model)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_reward_model(name, tokenizer, folder, loader=AutoModelForSequenceClassification):
    return save_model(name, tokenizer, folder, loader, num_labels=1)


def save_encoder_reward_model(folder):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "what", "comes", "after", "a", "b", "banana"]
    BertTokenizer({word: number for number, word in enumerate(words)}).save_pretrained(folder)
    torch.manual_seed(0)
    config = AutoConfig.for_model("bert", **_SIZES | {"num_labels": 1, "pad_token_id": 0})
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    return folder
