"""What the adapters say about parameters, activations and FLOPs is what transformers' models have and do."""

import json

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM

from hpo.attention.interface import hidden_states
from hpo.attention.packing import pack
from hpo.config.worker_schema import ModelConfig
from hpo.families import Family, Heads, register_family
from hpo.families.size import ModelSize
from hpo.models.loading import load_model, recompute_norms
from hpo.models.token_models import PolicyModel
from hpo.parallel.flops import CostModel
from hpo.parallel.sequence_parallel import share_of
from hpo.parallel.sharding import layers_of
from hpo.plan.layout import SequenceSplit
from tests.support import tiny
from tests.support.families import CPU, make_rows
from tests.support.plain import load_plain
from tests.support.tiny import TEXT_FAMILIES

SHAPE = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
GEMMA4_BY_KIND = {"num_key_value_heads": 8, "num_global_key_value_heads": 2, "attention_k_eq_v": True}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
# Configs of full size, which leave out whatever transformers has a default for.
FULL_SIZE = [
    *((family, {}) for family in TEXT_FAMILIES),
    ("gpt_oss", {"num_experts": 32, "attention_bias": False}),
    ("gemma2", {"attention_bias": True, "tie_word_embeddings": False}),
    ("gemma4_text", {"num_key_value_heads": 1, "num_kv_shared_layers": 4, "use_double_wide_mlp": True}),
    ("gemma4_text", GEMMA4_BY_KIND | GEMMA4_EXPERTS | {"hidden_size_per_layer_input": 0, "attention_bias": True}),
    ("glm4_moe", {"head_dim": 128, "attention_bias": True, "use_qk_norm": True, "first_k_dense_replace": 3}),
    ("deepseek_v3", {"q_lora_rank": None, "n_shared_experts": 2, "n_routed_experts": 64, "attention_bias": True}),
    ("granite", {"num_key_value_heads": 8, "tie_word_embeddings": True, "mlp_bias": True}),
    ("seed_oss", {"attention_bias": False, "attention_out_bias": True}),
]


def size_of(folder):
    return ModelSize.of(json.loads((folder / "config.json").read_text()))


@pytest.mark.parametrize(("family", "settings"), FULL_SIZE)
def test_parameters_are_counted_at_full_size_from_a_config_that_omits_defaults(family, settings):
    settings = settings | {"num_hidden_layers": 14}  # More layers would only repeat these.
    if family == "lfm2_moe":  # transformers has no default for this.
        settings["layer_types"] = ["conv", "full_attention"] * 7
    config = AutoConfig.for_model(family, **settings)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    saved = json.loads(config.to_json_string())
    written = {"model_type": family} | {name: saved[name] for name in SHAPE if name in saved} | settings
    assert [ModelSize.of(each).parameters() for each in (written, saved)] == [model.num_parameters()] * 2


@pytest.mark.parametrize("damage", [{"intermediate_size": None}, {"layer_types": ["full_attention"]}])
def test_a_damaged_config_has_no_size(model_folder, damage):
    assert ModelSize.of(size_of(model_folder("gemma4_experts")).config | {"num_hidden_layers": 3} | damage) is None


@pytest.mark.parametrize("name", tiny.PACKED_MODELS)
def test_the_heads_are_those_that_attention_receives(model_folder, name):
    seen, keys = {}, []

    def attention(query, key, value, scale, window, layer, **_):
        is_own = not any(key.data_ptr() == earlier.data_ptr() for earlier in keys)
        keys.append(key)
        seen[layer] = Heads(query.shape[1], key.shape[1], key.shape[2], value.shape[2], is_own)
        return value.repeat_interleave(query.shape[1] // key.shape[1], 1)

    size, model = size_of(model_folder(name)), load_model(ModelConfig(str(model_folder(name))), torch.float32)
    packed = pack([np.arange(3)], [np.arange(2)], [0], CPU)
    share = share_of(packed, packed.predictors, SequenceSplit())
    with torch.no_grad():
        hidden_states(model, packed.input_ids, packed.position_ids, attention, share.recurrence)
    assert size.heads == tuple(map(seen.get, range(size.layers)))
    assert size.cached_by_a_token == sum(h.keys * (h.key_size + h.value_size) for h in seen.values() if h.has_own_keys)


@pytest.mark.parametrize("name", tiny.PACKED_MODELS)
def test_the_count_of_activations_is_near_what_the_fullest_layer_keeps(model_folder, name):
    policy = PolicyModel(load_model(ModelConfig(str(model_folder(name))), torch.float32), torch.float32)
    recompute_norms(policy.model)
    weights, kept = {each.untyped_storage().data_ptr() for each in policy.parameters()}, []

    def note(tensor):
        if (storage := tensor.untyped_storage()).data_ptr() not in weights:
            kept[-1][storage.data_ptr()] = storage.nbytes()
        return tensor

    saving = torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor)
    for layer in layers_of(policy.model):
        layer.register_forward_pre_hook(lambda *_: kept.append({}) or saving.__enter__())
        layer.register_forward_hook(lambda *_: saving.__exit__())
    policy(make_rows(((128, [64]),)), 1.0)
    measured = max(sum(layer.values()) for layer in kept) / 4 / policy.tokens_computed
    size = size_of(model_folder(name))
    assert sum(size.kept_by_a_layer()) + size.kept_by_an_unfused_layer == pytest.approx(measured, rel=0.25)


@pytest.mark.parametrize(
    "name", ["llama", "qwen3_moe", "gpt_oss", "gemma4_text", "gemma4_experts", "glm4_moe", "deepseek_v3", "soft_cap"]
)
def test_the_flops_are_those_that_torch_counts(model_folder, name):
    model, length = load_plain(model_folder(name), experts_implementation="eager"), 16
    with FlopCounterMode(display=False) as counter:
        model(torch.arange(length)[None]).logits.sum().backward()
    costs = CostModel.of(model)
    # Eager attention computes every pair, and RoPE's angles are a small product that the cost model leaves out.
    expected = length * (costs.token + costs.head + costs.pair * length)
    assert counter.get_total_flops() == pytest.approx(expected, rel=2e-4)


def test_without_an_adapter_only_attention_layers_have_pairs(model_folder):
    one_layer = 12 * 4 * 8
    assert CostModel.of(load_plain(model_folder("recurrent"))).pair == one_layer
    assert CostModel.of(load_plain(model_folder("mamba"))).pair == 0


def test_an_adapter_finds_the_heads_of_a_config_that_has_its_own_names(model_folder):
    without = CostModel.of(model := load_plain(model_folder("gpt2")))
    register_family("gpt2")(type("Gpt2", (Family,), {}))
    assert CostModel.of(model) == without and without.pair == 2 * 12 * 4 * 8


@pytest.mark.parametrize(("name", "state"), [("qwen3_5_moe_text", 4 * 8 * 6), ("lfm2_moe", 0)])
def test_a_recurrent_layer_costs_by_the_token_and_has_no_pairs(model_folder, name, state):
    model = load_plain(model_folder(name))
    weights = dict(model.base_model.layers.named_parameters())
    matrices = sum(w.numel() * (3 / 4 if ".experts." in key else 1) for key, w in weights.items() if w.ndim > 1)
    costs = CostModel.of(model)
    assert costs.pair == 12 * 4 * 8 and costs.token == 6 * (matrices + 3 * state)
