"""What newer families ask of the torch engine: a cache shape for each layer, recurrent states, buffers and experts."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest
import torch

from hpo.engines import StopReason, TorchEngine
from hpo.engines.torch_engine import recurrent_state
from hpo.engines.torch_engine.decoders import PlainDecoder, SharedPrefixDecoder
from hpo.engines.torch_engine.kv_cache import KVShape
from hpo.errors import ConfigError, EngineError
from hpo.families import Heads
from hpo.families.adapter import FAMILIES
from hpo.models.gathering import weight_buckets
from hpo.models.loading import load_model, stored_tensors
from hpo.models.routing import recording
from tests.engines.test_torch_engine import (
    PROMPTS,
    assert_log_probs_match,
    generate,
    held_bytes,
    record_batches,
    record_held_bytes,
    request,
    tokens_of,
    two_turns,
    uneven_requests,
    until_tokens,
)
from tests.support.plain import load_plain, plain_log_probs

HYBRIDS = ["qwen3_5_text", "lfm2"]


def perturbed(folder):
    model = load_plain(folder)
    generator = torch.Generator().manual_seed(0)
    for tensor in stored_tensors(model).values():
        tensor.data += 0.05 * torch.randn(tensor.shape, generator=generator)
    return model


def interrupted(engine, requests, new):
    """Generate, with a sleep and the weights of `new` after the first four tokens."""

    async def scenario():
        calls = [asyncio.create_task(engine.generate(each)) for each in requests]
        await until_tokens(engine, 4)
        await engine.sleep()
        assert isinstance(decoder := engine.batcher.decoder, PlainDecoder) or not held_bytes(decoder)
        await engine.load_weights([stored_tensors(new)], version=1)
        await engine.resume()
        return await asyncio.gather(*calls)

    return asyncio.run(scenario())


@pytest.mark.parametrize(
    ("name", "numbers_per_token", "numbers_per_row"),
    [
        ("gemma4_text", 2 * 2 * 8 + 2 * 2 * 16, 0),  # Its last two layers store nothing.
        ("gemma4_experts", 2 * 2 * 8 + 1 * 2 * 16, 0),
        ("deepseek_v3", 2 * 4 * (16 + 8), 0),
        ("qwen3_5_text", 2 * 2 * 8, 4 * 8 * 6 + 3 * (2 * 2 * 8 + 4 * 6)),
        ("lfm2", 2 * 2 * 8, 2 * 32),
    ],
)
def test_the_budget_counts_the_bytes_that_the_cache_holds(make_engine, name, numbers_per_token, numbers_per_row):
    engine = make_engine(name=name)
    generate(engine, [request(seed=n) for n in range(3)])
    decoder = engine.batcher.decoder
    assert (decoder.shape.bytes_per_token, decoder.shape.state_bytes) == (4 * numbers_per_token, 4 * numbers_per_row)
    assert held_bytes(decoder) == 4 * (decoder.pages.slots * 8 * numbers_per_token + 3 * numbers_per_row) > 0


def test_a_model_whose_layers_differ_has_a_shape_without_its_adapter(model_folder, monkeypatch):
    monkeypatch.setattr(FAMILIES, "find", lambda model_type: None)
    shape = KVShape.of(load_plain(model_folder("gemma4_experts")))
    assert shape.layers == (Heads(4, 2, 8, 8), Heads(4, 1, 16, 16))


def test_an_adapter_that_misstates_its_heads_is_named(make_engine, monkeypatch):
    monkeypatch.setattr(FAMILIES.get("llama"), "heads", lambda self, layer: Heads(4, 4, 8, 8))
    with pytest.raises(ConfigError, match=r"has 2 key heads .* llama family's adapter"):
        generate(make_engine(), [request()])


@pytest.mark.parametrize("name", HYBRIDS)
def test_a_hybrid_computes_each_token_once_and_a_reused_row_keeps_no_state(make_engine, model_folder, name):
    engine, requests = make_engine("max_num_seqs=2", name=name), uneven_requests()
    assert isinstance(engine.batcher.decoder, SharedPrefixDecoder)
    sizes, plain = record_batches(engine), load_plain(model_folder(name))
    in_turn = generate(engine, requests)
    assert sum(sizes) == sum(map(len, PROMPTS)) + sum(each.params.max_tokens - 1 for each in requests)
    assert_log_probs_match(plain, requests, in_turn)

    decoder = engine.batcher.decoder
    for part in decoder.states.parts.values():
        with torch.inference_mode():
            part.fill_(torch.nan)
    assert tokens_of(generate(engine, requests)) == tokens_of(in_turn)
    assert tokens_of(generate(make_engine(name=name), requests[::-1]))[::-1] == tokens_of(in_turn)


def test_a_samples_state_matters_to_these_tests(make_engine, model_folder, monkeypatch):
    monkeypatch.setattr(recurrent_state.StateRows, "move", lambda self, moves: None)
    requests = uneven_requests()
    results = generate(make_engine(name="qwen3_5_text"), requests)
    with pytest.raises(AssertionError):
        assert_log_probs_match(load_plain(model_folder("qwen3_5_text")), requests, results)


@pytest.mark.parametrize("name", HYBRIDS)
@pytest.mark.parametrize(
    ("edit", "new_tokens"),
    [
        (lambda ids: ids, 3),
        (lambda ids: ids[:-2], 1),
        (lambda ids: ids[:-3], None),
        (lambda ids: np.insert(ids, -4, 44), None),
    ],
    ids=["extended", "one_token_more", "cut_at_the_boundary", "rewritten"],
)
def test_a_hybrid_goes_on_only_from_the_end_of_a_context_or_a_turn(make_engine, model_folder, name, edit, new_tokens):
    requests, results, prefilled = two_turns(make_engine(name=name), edit)
    assert_log_probs_match(load_plain(model_folder(name)), requests, results)
    contexts = {tuple(each.prompt_ids) for each in requests}

    def after_prompt(ids):
        return len(ids) - max(len(each) * (ids[: len(each)] == tuple(each)) for each in PROMPTS)

    assert prefilled == (new_tokens * len(contexts) if new_tokens else sum(map(after_prompt, contexts)))


def test_a_hybrids_states_and_earlier_turns_stay_within_the_budget(make_engine, model_folder):
    budget = 18_000  # A state takes 1,440 bytes, and a token 128.
    engine = make_engine(f"kv_cache_gib={budget / 2**30}", name="qwen3_5_text")
    held = record_held_bytes(engine)
    assert_log_probs_match(load_plain(model_folder("qwen3_5_text")), *two_turns(engine)[:2])
    assert 0.8 * budget < max(held) <= budget


def test_an_aborted_sample_leaves_the_others_their_states(make_engine, model_folder):
    engine, requests = make_engine(name="qwen3_5_text"), [request(prompt, seed=1) for prompt in PROMPTS]

    async def scenario():
        calls = [asyncio.create_task(engine.generate(each)) for each in requests]
        await until_tokens(engine, 4)
        await engine.abort([requests[0].request_id])
        await engine.resume()
        return await asyncio.gather(*calls)

    results = asyncio.run(scenario())
    assert [result.stop_reason for result in results] == [StopReason.ABORT, StopReason.LENGTH, StopReason.LENGTH]
    assert_log_probs_match(load_plain(model_folder("qwen3_5_text")), requests, results)


@pytest.mark.parametrize("name", ["qwen3_next", "lfm2_moe", "gemma4_text", "recurrent"])
def test_samples_go_on_under_new_weights_and_buffers_with_no_stale_state(make_engine, model_folder, name):
    old, new = load_plain(model_folder(name)), perturbed(model_folder(name))
    requests = [request(prompt, seed=1) for prompt in PROMPTS]
    for asked, got in zip(requests, interrupted(make_engine(name=name), requests, new), strict=True):
        before, after = (
            plain_log_probs(model, [asked.prompt_ids], [got.token_ids])[0][0].detach() for model in (old, new)
        )
        np.testing.assert_allclose(got.log_probs, torch.cat([before[:4], after[4:]]), atol=3e-5)


@pytest.mark.parametrize(
    ("name", "buffer", "dtype"),
    [
        ("glm4_moe", "e_score_correction_bias", torch.float32),
        ("deepseek_v3", "e_score_correction_bias", torch.float32),
        ("lfm2_moe", "expert_bias", torch.float32),
        ("gemma4_text", "layer_scalar", torch.bfloat16),
    ],
)
def test_a_bfloat16_copy_takes_its_buffers_from_the_actor(make_engine, name, buffer, dtype):
    loaded = make_engine("dtype=bf16", name=name)
    setup = loaded.setup
    engine = TorchEngine(replace(setup, weights_follow=True))  # This one starts from a skeleton.
    actor = load_model(setup.config.actor_rollout_ref.model, torch.float32)
    for version in range(2):
        asyncio.run(engine.sleep())
        asyncio.run(engine.load_weights(weight_buckets(actor, torch.device("cpu"), torch.bfloat16, 2**12), version))
    own = {key: each for key, each in engine.model.named_buffers() if key.endswith(buffer)}
    assert own
    for key, tensor in own.items():
        assert tensor.dtype == dtype and tensor.equal(actor.get_buffer(key).to(dtype))
    got, want = (generate(each, [request()])[0] for each in (engine, loaded))
    np.testing.assert_array_equal(got.log_probs, want.log_probs)


def wanting(requests):
    return [replace(each, wants_experts=True) for each in requests]


@torch.no_grad()
def experts_alone(model, asked, got):
    with recording(model) as routing:
        model(input_ids=torch.tensor([[*asked.prompt_ids, *got.token_ids[:-1]]]), use_cache=False)
    return np.sort(routing.experts().numpy())


@pytest.mark.parametrize(("name", "has_adapter"), [("deepseek_v3", True), ("qwen3_next", True), ("qwen3_moe", False)])
def test_a_request_that_wants_its_experts_gets_those_of_each_token(make_engine, model_folder, name, has_adapter):
    engine, plain = make_engine("max_num_seqs=4", name=name), load_plain(model_folder(name))
    if not has_adapter:
        engine.batcher.decoder = PlainDecoder(load_plain(model_folder(name)), 2**30)
    requests = [replace(each, wants_experts=n % 3 > 0) for n, each in enumerate(uneven_requests())]
    for asked, got in zip(requests, generate(engine, requests), strict=True):
        if asked.wants_experts:
            assert got.experts.dtype == np.int8
            np.testing.assert_array_equal(np.sort(got.experts), experts_alone(plain, asked, got))
        else:
            assert got.experts is None


@pytest.mark.parametrize("first_wants", [True, False])
def test_a_next_turn_has_the_experts_of_the_tokens_that_it_reuses(make_engine, model_folder, first_wants):
    engine = make_engine(name="qwen3_moe")
    first = replace(request(), episode="0", may_go_on=True, wants_experts=first_wants)
    context = np.concatenate([first.prompt_ids, generate(engine, [first])[0].token_ids[:6], [7, 8]])
    sizes, second = record_batches(engine), replace(first, prompt_ids=context, wants_experts=True)
    (got,) = generate(engine, [second])
    assert sizes[0] == (2 if first_wants else len(context))
    np.testing.assert_array_equal(
        np.sort(got.experts), experts_alone(load_plain(model_folder("qwen3_moe")), second, got)
    )


def test_a_token_keeps_the_experts_of_the_pass_that_sampled_the_next(make_engine, model_folder):
    old, new = load_plain(model_folder("qwen3_moe")), perturbed(model_folder("qwen3_moe"))
    (asked,) = wanting([request()])
    (got,) = interrupted(make_engine(name="qwen3_moe"), [asked], new)
    before, after, fed = experts_alone(old, asked, got), experts_alone(new, asked, got), len(asked.prompt_ids) + 3
    assert (before[:fed] != after[:fed]).any() and (before[fed:] != after[fed:]).any()
    np.testing.assert_array_equal(np.sort(got.experts), np.concatenate([before[:fed], after[fed:]]))


def test_no_router_is_watched_until_a_request_wants_experts(make_engine):
    engine = make_engine(name="qwen3_moe")
    generate(engine, [request()])
    assert not any(module._forward_pre_hooks for module in engine.model.modules())


def test_a_dense_model_refuses_only_the_request_that_wants_experts(make_engine):
    engine = make_engine()
    with pytest.raises(EngineError, match="has no experts"):
        generate(engine, wanting([request()]))
    assert len(generate(engine, [request()])[0].token_ids) == 10
