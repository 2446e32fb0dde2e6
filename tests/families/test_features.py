"""Each special feature of a tiny model changes its result, so a path that loses the feature fails the other tests."""

import pytest
import torch

from tests.support.plain import load_plain, relative_error

IDS = torch.arange(3, 27)[None]


@torch.no_grad()
def logits(model):
    return model(IDS).logits


@pytest.mark.parametrize(
    ("name", "without"),
    [
        ("gemma2", {"attn_logit_softcapping": None}),
        ("gemma2", {"final_logit_softcapping": None}),
        ("gemma2", {"sliding_window": 99}),
        ("gemma4_text", {"final_logit_softcapping": None}),
        ("gemma4_text", {"sliding_window": 99}),
        ("gpt_oss", {"sliding_window": 99}),
        ("glm4_moe", {"topk_group": 4}),
        ("deepseek_v3", {"topk_group": 4}),
        ("granite", {"embedding_multiplier": 1.0}),
        ("granite", {"attention_multiplier": 8**-0.5}),
        ("granite", {"residual_multiplier": 1.0}),
        ("granite", {"logits_scaling": 1.0}),
        ("soft_cap", {"attn_logit_softcapping": None}),
    ],
)
def test_a_setting_changes_the_logits(model_folder, name, without):
    folder = model_folder(name)
    assert relative_error(logits(load_plain(folder, **without)), logits(load_plain(folder))) > 0.01


@pytest.mark.parametrize(
    ("name", "ending", "neutral"),
    [
        ("gpt_oss", "sinks", -1e4),
        ("gpt_oss", "_proj_bias", 0),
        ("glm4_moe", "e_score_correction_bias", 0),
        ("deepseek_v3", "e_score_correction_bias", 0),
        ("deepseek_v3", "shared_experts.down_proj.weight", 0),
        ("gemma4_text", "layer_scalar", 1),
        ("gemma4_text", "embed_tokens_per_layer.weight", 0),
        ("gemma4_experts", "per_expert_scale", 1),
        ("sinks", "sinks", -1e4),
    ],
)
def test_a_tensor_changes_the_logits(model_folder, name, ending, neutral):
    want = logits(model := load_plain(model_folder(name)))
    for tensor in (tensor for key, tensor in model.state_dict().items() if key.endswith(ending)):
        tensor.fill_(neutral)
    assert relative_error(logits(model), want) > 0.01
