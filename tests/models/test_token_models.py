import json

import numpy as np
import pytest
import torch

from hpo.attention import interface
from hpo.attention.kernels import PRODUCTS
from hpo.checkpoint.exporting import export_model
from hpo.config.worker_schema import ModelConfig
from hpo.errors import ConfigError
from hpo.models.loading import (
    enable_gradient_checkpointing,
    end_token_ids,
    is_packed,
    load_model,
    recompute_norms,
    stored_tensors,
)
from hpo.models.token_models import ValueModel
from hpo.protocol import pad_rows
from tests.support import tiny
from tests.support.families import assert_matches_transformers, make_rows, policy, results
from tests.support.plain import load_plain, needs_gpu, plain_log_probs, relative_error


@pytest.mark.parametrize("name", ["llama", "qwen2", "mistral"])
def test_attention_by_products_equals_transformers(model_folder, name, monkeypatch):
    monkeypatch.setattr(interface, "kernel_for", PRODUCTS)
    assert_matches_transformers(policy(model_folder(name)), load_plain(model_folder(name)), make_rows())


@pytest.mark.parametrize("name", tiny.PLAIN_MODELS)
def test_a_model_that_cannot_be_packed_takes_the_plain_path(model_folder, name):
    model = policy(model_folder(name))
    enable_gradient_checkpointing(model.model)
    assert not is_packed(model.model)
    assert_matches_transformers(model, load_plain(model_folder(name)), make_rows())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("name", ["qwen3", "mistral"])
def test_bfloat16_arithmetic_stays_close_and_keeps_float32_gradients(model_folder, name, device):
    half, plain = policy(model_folder(name), torch.bfloat16, torch.device(device)), load_plain(model_folder(name))
    rows = make_rows(device=device)
    got, got_gradient = results(half.model, half(rows, 1.0), rows)
    want, want_gradient = results(plain, plain_log_probs(plain, rows.prompts, rows.responses), rows)
    assert got.dtype == half.model.dtype == torch.float32
    assert 1e-5 < relative_error(got, want) < 0.01
    assert relative_error(got_gradient, want_gradient) < 0.05


@pytest.mark.parametrize(("shared", "tokens"), [(True, 96), (False, 288)])
def test_the_layers_see_a_shared_prompt_once(model_folder, shared, tokens):
    fast, seen = policy(model_folder()), []
    fast.model.model.layers[0].mlp.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].shape[1]))
    fast(make_rows([(64, [8] * 4)], shared), 1.0)
    assert seen == [tokens] == [fast.tokens_computed]


@pytest.mark.parametrize(("recompute", "share"), [(enable_gradient_checkpointing, 0.25), (recompute_norms, 0.85)])
def test_recomputing_keeps_less_for_the_backward_pass(model_folder, recompute, share):
    def kept_bytes(model):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: (sizes.append(t.nbytes), t)[1], lambda t: t):
            model(make_rows([(200, [50, 50])]), 1.0)
        return sum(sizes)

    fast = policy(model_folder())
    before = kept_bytes(fast)
    recompute(fast.model)
    assert kept_bytes(fast) < before * share


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_values_are_those_of_the_state_before_each_token(model_folder, name):
    critic = ValueModel(load_model(ModelConfig(path=str(model_folder(name))), torch.float32, None), torch.float32)
    torch.nn.init.normal_(critic.value_head.weight)
    rows, plain = make_rows(), load_plain(model_folder(name)).base_model
    want = [
        critic.value_head(plain(torch.tensor([[*prompt, *response]]))[0])[0, len(prompt) - 1 : -1, 0]
        for prompt, response in zip(rows.prompts, rows.responses, strict=True)
    ]
    torch.testing.assert_close(critic(rows), pad_rows(want) * rows.mask, atol=3e-5, rtol=1e-5)


@pytest.mark.parametrize("spelling", ["type", "rope_type"])
def test_yarn_reaches_the_model_and_its_export(model_folder, tmp_path, spelling):
    yarn = {spelling: "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
    overrides = {"rope_scaling": yarn, "max_position_embeddings": 4096, "rope_theta": 500.0}
    fast, rows = policy(model_folder("qwen3"), override_config=overrides), make_rows()
    export_model(
        ModelConfig(str(model_folder("qwen3")), override_config=overrides), stored_tensors(fast.model), tmp_path
    )
    rope = json.loads((tmp_path / "config.json").read_text())["rope_parameters"]
    assert (rope["rope_type"], rope["factor"], rope["rope_theta"]) == ("yarn", 4.0, 500.0)
    assert is_packed(fast.model)
    assert_matches_transformers(fast, load_plain(tmp_path), rows)
    assert not torch.allclose(fast(rows, 1.0)[0], policy(model_folder("qwen3"))(rows, 1.0)[0], atol=1e-3)


def test_an_overridden_window_reaches_the_layers(model_folder):
    window = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 0}
    layers = policy(model_folder("qwen3"), override_config=window).model.model.layers
    assert [layer.self_attn.sliding_window for layer in layers] == [4, 4]


def test_a_misspelt_override_is_refused(model_folder):
    with pytest.raises(ConfigError, match="Did you mean max_position_embeddings"):
        policy(model_folder(), override_config={"max_position_embedding": 9})


def test_missing_weights_are_refused_and_not_drawn_at_random(model_folder):
    with pytest.raises(ConfigError, match=r"lacks .* such as model\.layers\.2"):
        policy(model_folder(), override_config={"num_hidden_layers": 3})


def test_the_generation_config_adds_end_tokens_and_survives_export(tokenizer, tmp_path):
    folder = tiny.save_model("llama", tokenizer, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"eos_token_id": [7, 9], "temperature": 0.6}')
    export_model(ModelConfig(str(folder)), stored_tensors(policy(folder).model), tmp_path / "out")
    for each in (folder, tmp_path / "out"):
        assert end_token_ids(ModelConfig(path=str(each)), tokenizer) == {7, 9, tiny.END}


@pytest.mark.parametrize("name", ["gpt2", "recurrent", "soft_cap"])
def test_rows_without_an_adapter_take_one_forward_pass(model_folder, name):
    model, calls = policy(model_folder(name)), []
    model.model.register_forward_hook(lambda *_: calls.append(1))
    model(make_rows(), 1.0)
    assert (len(calls), model.tokens_computed) == (1, 6 * 22)


LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "factor": 4.0}


@pytest.mark.parametrize("rope", [{"rope_type": "dynamic", "factor": 4.0}, LONG_ROPE], ids=["dynamic", "longrope"])
def test_a_row_keeps_the_rope_of_its_own_length_whatever_runs_before_or_beside_it(tokenizer, tmp_path, rope):
    rope = rope | {"rope_theta": 1e4} | ({"original_max_position_embeddings": 14} if rope is LONG_ROPE else {})
    positions = 56 if "short_factor" in rope else 14
    folder = tiny.save_model("llama", tokenizer, tmp_path, rope_parameters=rope, max_position_embeddings=positions)
    model, rows = policy(folder), make_rows()
    assert sorted(map(len, map(np.append, rows.prompts, rows.responses))) == [4, 10, 14, 17, 19, 22]
    alone = [
        plain_log_probs(load_plain(folder), [p], [r])[0][0] for p, r in zip(rows.prompts, rows.responses, strict=True)
    ]
    for _ in range(2):
        torch.testing.assert_close(model(rows, 1.0)[0], pad_rows(alone) * rows.mask, atol=3e-5, rtol=1e-5)
