"""Models without an adapter decode in batches, and each sample gets what it would get alone."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from hpo.engines.sample import Sample
from hpo.engines.torch_engine import own_forward
from hpo.engines.torch_engine.batcher import Batcher
from hpo.engines.torch_engine.decoders import PlainDecoder
from tests.engines.test_torch_engine import PROMPTS, request, uneven_requests
from tests.support import tiny

LIMIT = 12  # RoPE changes past this length. One prompt starts beyond it, and the samples of the others cross it.
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "original_max_position_embeddings": LIMIT,
    "short_factor": [1.0] * 4,
    "long_factor": [5.0] * 4,
}
DYNAMIC_ROPE = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
WINDOWS = {"sliding_window": tiny.WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
DELTA_RULE = {
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 8),
}
# These are built here with eager attention, so it does not matter whether their families have adapters.
PADDED = {
    "learned_positions": ("gpt2", {}),
    "alibi": ("bloom", {}),
    "state_only": ("mamba", {"state_size": 4}),
    "convolution": ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    "delta_rule": ("qwen3_5_text", DELTA_RULE),
    "positions_must_be_given": (
        "bamba",
        {"attn_layer_indices": [1], "mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 8},
    ),
    "sinks": ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2, **WINDOWS}),
}
UNPADDED = {
    "positions_from_the_cache": ("trocr", {"decoder_layers": 2, "decoder_ffn_dim": 48}),
    "positions_with_an_offset": ("roberta", {"is_decoder": True}),
    "no_cache": ("openai-gpt", {}),
}


def build(model_type, settings):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **tiny._SIZES | settings)
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def decode(model, requests, max_samples=5, max_prefill_tokens=999, budget=2**30):
    """Return the finished samples, and the shape of each forward pass's input."""
    decoder, shapes = PlainDecoder(model, budget), []
    with torch.inference_mode():
        assert decoder.shares_prefill in (True, False)  # The first use looks at the model's cache.
    hook = model.register_forward_pre_hook(
        lambda _, __, named: shapes.append(tuple(named["input_ids"].shape)), with_kwargs=True
    )
    batcher, samples = Batcher(decoder, str, max_samples, max_prefill_tokens, True), list(map(Sample, requests))
    batcher.add(samples)
    while not all(sample.stop_reason for sample in samples):
        batcher.step(0)
    hook.remove()
    assert not decoder.samples
    return samples, shapes


@torch.no_grad()
def assert_each_is_as_alone(model, samples):
    for sample in samples:
        ids = torch.tensor([[*sample.request.prompt_ids, *sample.tokens]])
        logits = model(input_ids=ids, use_cache=False).logits[0, -len(sample.tokens) - 1 : -1]
        want = logits.log_softmax(-1)[range(len(logits)), sample.tokens]
        np.testing.assert_allclose(sample.log_probs, want, atol=3e-5)


@pytest.mark.parametrize("name", PADDED)
def test_rows_of_any_length_share_one_forward_pass_while_samples_come_and_go(name):
    model = build(*PADDED[name])
    samples, shapes = decode(model, uneven_requests())
    assert_each_is_as_alone(model, samples)
    assert len(shapes) < 0.45 * sum(len(sample.tokens) for sample in samples)

    samples, shapes = decode(model, uneven_requests(), max_samples=9)
    steps = [(sum(len(s.tokens) > n for s in samples), 1) for n in range(1, max(len(s.tokens) for s in samples))]
    assert shapes == [(1, len(prompt)) for prompt in PROMPTS] + steps


@pytest.mark.parametrize("name", UNPADDED)
def test_where_padding_would_change_the_results_only_rows_of_one_length_share_a_pass(name):
    model = build(*UNPADDED[name])
    assert_each_is_as_alone(model, decode(model, uneven_requests())[0])
    samples, shapes = decode(model, uneven_requests(), max_samples=9)
    assert_each_is_as_alone(model, samples)
    assert len(shapes) <= sum(max(len(s.tokens) for s in samples if s.request.prompt_ids is p) for p in PROMPTS)


@pytest.mark.parametrize(
    ("name", "pads"), [("learned_positions", True), ("delta_rule", True), ("positions_with_an_offset", False)]
)
@torch.inference_mode()
def test_rounding_to_bfloat16_is_told_apart_from_wrong_positions(name, pads):
    assert own_forward.OwnForward(build(*(PADDED | UNPADDED)[name]).bfloat16()).traits.pads == pads


def test_a_cache_of_an_unknown_class_keeps_its_rows_and_they_count_in_the_budget():
    model, requests = build(*PADDED["learned_positions"]), [request(PROMPTS[2], n, seed=n) for n in (2, 6, 5, 6)]
    with patch.object(own_forward, "can_move_rows", lambda cache: False):
        three_rows = 3 * (8 + 6) * PlainDecoder(model, 0).shape.bytes_per_token
        samples, shapes = decode(model, requests, budget=three_rows)
        assert_each_is_as_alone(model, samples)
        assert shapes == [(3, 8), *[(3, 1)] * 5, (1, 8), *[(1, 1)] * 5]
        assert decode(model, requests, max_prefill_tokens=16)[1][:2] == [(2, 8), (2, 8)]


def test_dynamic_rope_has_the_frequencies_of_each_rows_own_length():
    settings = {"rope_parameters": DYNAMIC_ROPE, "max_position_embeddings": LIMIT}
    samples, shapes = decode(model := build("llama", settings), uneven_requests())
    assert len(shapes) < 0.75 * sum(len(sample.tokens) for sample in samples)
    assert model.model.rotary_emb.max_seq_len_cached == LIMIT  # Training may use this model next.
    for sample in samples:
        fresh, cache, want = build("llama", settings), None, []
        with torch.no_grad():
            for ids in [sample.request.prompt_ids.tolist(), *([token] for token in sample.tokens[:-1])]:
                output = fresh(input_ids=torch.tensor([ids]), past_key_values=cache)
                cache = output.past_key_values
                want.append(output.logits[0, -1].log_softmax(-1)[sample.tokens[len(want)]])
        np.testing.assert_allclose(sample.log_probs, want, atol=3e-5)


def test_long_rope_prefills_a_row_again_when_its_frequencies_switch():
    model = build("llama", {"rope_parameters": LONG_ROPE})
    samples, shapes = decode(model, uneven_requests())
    assert len(shapes) < 0.75 * sum(len(sample.tokens) for sample in samples)
    for sample in samples:
        ids, first = torch.tensor([[*sample.request.prompt_ids, *sample.tokens]]), len(sample.request.prompt_ids)
        with torch.no_grad():
            want = [model(ids[:, :n]).logits[0, -1].log_softmax(-1)[ids[0, n]] for n in range(first, ids.shape[1])]
        np.testing.assert_allclose(sample.log_probs, want, atol=3e-5)
