"""Hybrid models on the prefix tree equal transformers on each row alone."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification
from transformers.models.lfm2 import modeling_lfm2
from transformers.models.qwen3_5 import modeling_qwen3_5

from hpo.attention.interface import hidden_states, packed_attention
from hpo.attention.packing import pack
from hpo.config.worker_schema import ModelConfig
from hpo.errors import ConfigError, HpoError
from hpo.families.adapter import FAMILIES
from hpo.families.size import ModelSize
from hpo.models.loading import enable_gradient_checkpointing, is_packed, load_model, load_skeleton
from hpo.models.lora import add_adapter
from hpo.models.mixed_precision import cast_weights_in_forward
from hpo.models.token_models import PolicyModel, Rows, ScoreModel, ValueModel
from hpo.protocol import pad_rows
from hpo.recurrent import tree
from tests.support.families import CPU, assert_matches_transformers, make_rows, policy, results
from tests.support.plain import assert_same_gradient, load_plain, plain_log_probs, relative_error
from tests.support.tiny_hybrids import HYBRID_MODELS
from tests.support.trees import random_tree_rows

ONE_OF_EACH_KIND = ["qwen3_5_text", "qwen3_next", "lfm2"]


@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
def test_each_weight_of_a_recomputed_recurrent_layer_gets_its_gradient(model_folder, name):
    """Some are so small a part of the whole gradient that a fault in them could pass the families' own tests."""
    folder = model_folder(name, num_hidden_layers=3)  # The second recurrent layer reuses the first one's indices.
    fast, plain, rows = policy(folder), load_plain(folder), random_tree_rows(2, depth=8)
    enable_gradient_checkpointing(fast.model)
    fast(rows, 1.0)[0].sum().backward()
    (plain_log_probs(plain, rows.prompts, rows.responses)[0] * rows.mask).sum().backward()
    assert is_packed(fast.model)
    for mine, exact in zip(*(model.model.layers[::2].parameters() for model in (fast.model, plain)), strict=True):
        assert_same_gradient(mine.grad, exact.grad)


def test_the_tiny_models_state_outlasts_its_convolution(model_folder):
    layer = load_plain(model_folder("qwen3_5_text")).model.layers[0].linear_attn
    inputs = torch.randn(2, 30, 32, generator=torch.Generator().manual_seed(0))
    inputs[1, 10:] = inputs[0, 10:]
    assert relative_error(*layer(inputs)[:, -1]) > 0.05


@pytest.mark.parametrize("name", ["qwen3_5_text", "lfm2"])
@pytest.mark.parametrize("shared", [True, False])
def test_no_row_or_branch_reaches_another(model_folder, name, shared):
    fast, rows = policy(model_folder(name)), make_rows(shared=shared)
    before = fast(rows, 1.0)[0]
    for row, response in enumerate(rows.responses):
        responses = [*rows.responses[:row], (response + 1) % 256, *rows.responses[row + 1 :]]
        with torch.no_grad():
            moved = (fast(replace(rows, responses=responses), 1.0)[0] - before).abs().amax(1) > 1e-5
        assert moved.tolist() == [other == row for other in range(len(responses))]


@pytest.mark.parametrize("name", ["qwen3_5_text", "lfm2"])
def test_lora_trains_the_recurrent_layers_projections(model_folder, name):
    settings = ModelConfig(path=str(model_folder(name)), lora_rank=2)
    models = load_model(settings, torch.float32), load_plain(model_folder(name))
    for model in models:
        add_adapter(model, settings, seed=0)
        torch.manual_seed(0)
        for weight in (weight for part, weight in model.named_parameters() if "lora_B" in part):
            torch.nn.init.normal_(weight, std=0.02)
    adapted = {part: weight.numel() for part, weight in models[0].named_parameters() if weight.requires_grad}
    assert any("in_proj" in part for part in adapted)
    assert sum(adapted.values()) == size_of(model_folder(name)).adapter_parameters(2, "all-linear")
    enable_gradient_checkpointing(models[0])
    assert_matches_transformers(PolicyModel(models[0], torch.float32), models[1], random_tree_rows(3))


@pytest.mark.parametrize("name", ["qwen3_5_moe_text", "lfm2"])
def test_a_critic_values_each_row_as_transformers_does(model_folder, name):
    torch.manual_seed(0)
    head, rows = torch.nn.Linear(32, 1), random_tree_rows(4, rows=6)
    fast = ValueModel(load_model(ModelConfig(path=str(model_folder(name))), torch.float32, None), torch.float32, head)
    plain = AutoModel.from_pretrained(model_folder(name), attn_implementation="eager")
    values = [
        head(plain(torch.from_numpy(np.append(prompt, response))[None]).last_hidden_state[0, len(prompt) - 1 : -1])
        for prompt, response in zip(rows.prompts, rows.responses, strict=True)
    ]
    got = results(fast.model, [fast(rows)] * 2, rows)
    want = results(plain, [pad_rows(each[:, 0] for each in values)] * 2, rows)
    assert is_packed(fast.model) and max(map(relative_error, got, want)) <= 1e-5


def test_a_reward_model_scores_each_row_as_transformers_does(model_folder):
    folder = model_folder("qwen3_5_text", loader=AutoModelForSequenceClassification, num_labels=1)
    fast = ScoreModel(load_model(ModelConfig(path=str(folder)), torch.float32, "score"), torch.float32, False)
    plain, rows = AutoModelForSequenceClassification.from_pretrained(folder), make_rows()
    last = pad_rows(np.arange(len(response)) == len(response) - 1 for response in rows.responses)
    texts = [np.append(prompt, response[:-1]) for prompt, response in zip(rows.prompts, rows.responses, strict=True)]
    want = torch.cat([plain(torch.from_numpy(text)[None]).logits[0] for text in texts])
    got = fast(Rows(rows.prompts, rows.responses, rows.prefixes, last))[last]
    assert is_packed(fast.model) and relative_error(got, want) <= 1e-5


@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
def test_mixed_precision_computes_as_a_model_stored_in_bfloat16_does(model_folder, name):
    mixed, rows = policy(model_folder(name), torch.bfloat16), make_rows()
    cast_weights_in_forward(mixed.model, torch.bfloat16, CPU)
    enable_gradient_checkpointing(mixed.model)
    halved = PolicyModel(load_model(ModelConfig(path=str(model_folder(name))), torch.bfloat16), torch.bfloat16)
    (got, got_gradient), (same, _), (_, exact_gradient) = (
        results(model, model(rows, 1.0), rows) for model in (mixed, halved, policy(model_folder(name)))
    )
    assert got.equal(same)
    assert 1e-4 < relative_error(got_gradient, exact_gradient) < 0.15


@pytest.mark.parametrize("name", ["qwen3_5_text", "lfm2"])
def test_a_packed_hybrid_raises_without_a_recurrence(model_folder, name):
    fast, rows = policy(model_folder(name)), make_rows()
    fast(rows, 1.0)  # An earlier pass must not leave its recurrence behind.
    packed = pack(rows.prompts, rows.responses, rows.prefixes, CPU)
    with pytest.raises(HpoError, match="no hpo_recurrence"):
        hidden_states(fast.model, packed.input_ids, packed.position_ids, packed_attention(packed.segments, CPU))


def test_a_padding_mask_is_not_ignored(model_folder):
    model, ids = policy(model_folder("lfm2")).model, torch.tensor([[1, 2, 3]])
    with pytest.raises(HpoError, match="was given attention_mask"):
        model(ids, attention_mask=torch.tensor([[0, 1, 1]]), use_cache=False, hpo_recurrence=object())


@pytest.mark.parametrize(("name", "source"), [("qwen3_5_text", modeling_qwen3_5), ("lfm2", modeling_lfm2)])
def test_only_models_that_hpo_packs_leave_transformers_kernels(model_folder, monkeypatch, name, source):
    """transformers binds these names to CUDA kernels wherever their packages are installed, even for a CPU."""

    def cuda_only(*_, **__):
        raise RuntimeError("This kernel needs a GPU")

    for kernel in {"causal_conv1d_fn", "torch_chunk_gated_delta_rule"} & vars(source).keys():
        monkeypatch.setattr(source, kernel, cuda_only)
    assert policy(model_folder(name))(make_rows(), 1.0)[0].isfinite().all()
    rope = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}
    for unpacked in (load_plain(model_folder(name)), policy(model_folder(name), override_config=rope).model):
        with pytest.raises(RuntimeError, match="needs a GPU"):
            unpacked(torch.tensor([[1, 2, 3]]), use_cache=False)


@pytest.mark.parametrize(
    ("modules", "message"),
    [(("Renamed",), "1 recurrent layers, and 0 of them hold a Renamed"), (("Lfm2MLP",), "parts w1, w2, w3")],
)
def test_an_adapter_that_lists_the_wrong_module_is_refused(model_folder, monkeypatch, modules, message):
    monkeypatch.setattr(FAMILIES.get("lfm2"), "recurrent_modules", modules)
    with pytest.raises(ConfigError, match=message):
        load_skeleton(ModelConfig(path=str(model_folder("lfm2"))), torch.float32)


def test_other_models_plan_no_recurrence(model_folder, monkeypatch):
    for helper in ("upload", "_in_waves", "_with_history"):
        monkeypatch.delattr(tree, helper)
    assert policy(model_folder())(make_rows(), 1.0)[0].isfinite().all()


def size_of(folder):
    return ModelSize.of(json.loads((folder / "config.json").read_text()))


@pytest.mark.parametrize("name", HYBRID_MODELS)
def test_the_size_is_that_of_the_model_and_of_its_cache(model_folder, name):
    plain, size = load_plain(model_folder(name)), size_of(model_folder(name))
    assert size.parameters() == plain.num_parameters()
    recurrent, attending = plain(torch.arange(9)[None]).past_key_values.layers
    state, tail = recurrent.recurrent_states[0], recurrent.conv_states[0][..., 1:]  # transformers keeps one input more.
    assert size.state_bytes(2) == (0 if state is None else 4 * state.numel()) + 2 * tail.numel()
    assert 9 * size.cached_by_a_token == attending.keys.numel() + attending.values.numel()


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_5_text", {"intermediate_size": 96, "attention_bias": True}),
        ("qwen3_5_moe_text", {}),
        ("qwen3_next", {"intermediate_size": 96, "decoder_sparse_step": 2}),
        ("lfm2", {"block_ff_dim": 1000, "block_ffn_dim_multiplier": 1.3, "full_attn_idxs": [2]}),
        ("lfm2", {"block_ff_dim": 1000, "block_auto_adjust_ff_dim": False}),
        ("lfm2_moe", {"layer_types": ["conv", "conv", "full_attention", "conv"]}),
    ],
)
def test_a_config_that_leaves_settings_to_their_defaults_is_counted_exactly(family, settings):
    stated = {"vocab_size": 100, "hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 16, **settings}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **stated))
    assert ModelSize.of({"model_type": family, **stated}).parameters() == model.num_parameters()
