"""The engine's contract, and the work that its fast path saves."""

import asyncio
from collections import Counter
from dataclasses import replace
from itertools import count

import numpy as np
import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from hpo.engines import GenerationRequest, SamplingParams, StopReason
from hpo.engines.torch_engine import decode_attention, small_batch_matmul
from hpo.engines.torch_engine.sampling import gumbel_max, truncate
from hpo.errors import EngineError
from hpo.models import cpu_matmul
from tests.support import tiny
from tests.support.plain import load_plain, needs_gpu, plain_log_probs, relative_error
from tests.support.trees import distinct_prefixes

PROMPTS = [np.random.default_rng(length).integers(256, size=length) for length in (19, 1, 8)]
_ids = count()
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


def request(prompt=PROMPTS[0], max_tokens=10, **params):
    return GenerationRequest(
        request_id=str(next(_ids)), prompt_ids=prompt, params=SamplingParams(max_tokens=max_tokens, **params)
    )


def uneven_requests(**params):
    return [request(prompt, 2 + 5 * n + len(prompt) % 3, seed=n, **params) for prompt in PROMPTS for n in range(3)]


def generate(engine, requests):
    async def together():
        return await asyncio.gather(*map(engine.generate, requests))

    return asyncio.run(together())


def tokens_of(results):
    return [result.token_ids.tolist() for result in results]


def assert_log_probs_match(model, requests, results, atol=3e-5):
    for asked, got in zip(requests, results, strict=True):
        want = plain_log_probs(model, [asked.prompt_ids], [got.token_ids], asked.params.temperature or 1)[0][0]
        np.testing.assert_allclose(got.log_probs, want.detach(), atol=atol)


def record_batches(engine):
    sizes = []
    engine.model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: sizes.append(inputs[0].numel()))
    return sizes


async def until_tokens(engine, number):
    """Pause once the running samples have that many tokens, whatever the threads' timing."""
    step, loop, reached = engine.batcher.step, asyncio.get_running_loop(), asyncio.Event()

    async def pause():
        reached.set()
        await engine.pause()

    def step_and_check(version):
        finished = step(version)
        if len(engine.batcher.decoder.samples[0].tokens) == number:
            engine.batcher.step = step
            asyncio.run_coroutine_threadsafe(pause(), loop)
        return finished

    engine.batcher.step = step_and_check
    await reached.wait()
    await engine.pause()


@pytest.mark.parametrize("name", tiny.MODELS)
def test_log_probs_equal_transformers_while_samples_come_and_go(make_engine, model_folder, name):
    requests = uneven_requests(temperature=0.6, top_k=20, top_p=0.9)
    results = generate(make_engine("max_num_seqs=4", name=name), requests)
    assert [len(result.token_ids) for result in results] == [each.params.max_tokens for each in requests]
    assert_log_probs_match(load_plain(model_folder(name)), requests, results)


@pytest.mark.parametrize("name", ["llama", "mistral", "gpt_oss"])
def test_the_gpu_form_of_decode_attention_gives_the_same(make_engine, model_folder, name, monkeypatch):
    monkeypatch.setattr(
        decode_attention, "attend", lambda q, kv, *rest: decode_attention.attend_by_products(q, *kv, *rest)
    )
    requests = uneven_requests()
    assert_log_probs_match(load_plain(model_folder(name)), requests, generate(make_engine(name=name), requests))


@pytest.mark.parametrize("name", ["mistral", "qwen3_5_text"])
@pytest.mark.parametrize("device", DEVICES)
def test_in_bfloat16_it_decodes_from_a_copy_and_stays_close(make_engine, model_folder, name, device):
    engine, requests = make_engine("dtype=bf16", name=name, shares_weights=True, device=device), uneven_requests()
    assert (engine.model.dtype, engine.setup.actor_model.dtype) == (torch.bfloat16, torch.float32)
    assert_log_probs_match(load_plain(model_folder(name)), requests, generate(engine, requests), atol=0.15)


@pytest.mark.parametrize("device", DEVICES)
def test_large_scores_are_not_rounded_to_bfloat16(device):
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(2, 3, places, 64, generator=generator).bfloat16() for places in (4, 50, 50))
    k = k + 60
    got, _ = decode_attention.attend_by_products(*(x.to(device) for x in (q, k, v, torch.zeros(1))), 0.125)
    want = torch.nn.functional.scaled_dot_product_attention(q.double(), k.double(), v.double(), scale=0.125)
    assert relative_error(got.cpu(), want) < 0.005


@pytest.mark.skipif(not small_batch_matmul.IS_AVAILABLE, reason="needs MKL on x86")
@pytest.mark.parametrize("bias", [True, False])
def test_a_thin_product_equals_the_plain_one_and_is_used_only_to_decode(bias):
    linear = torch.nn.Linear(24, 40, bias=bias)
    small_batch_matmul.use_small_batch_matmul(linear)
    for mode, tokens, is_thin in [
        (torch.inference_mode, 5, True),
        (torch.inference_mode, 99, False),
        (torch.no_grad, 5, False),
    ]:
        inputs = torch.randn(1, 24, tokens, generator=torch.Generator().manual_seed(0)).mT
        with mode(), torch.profiler.profile(acc_events=True) as profile:
            outputs = linear(inputs)
        torch.testing.assert_close(outputs, torch.nn.functional.linear(inputs, linear.weight, linear.bias).detach())
        assert any(event.name == "aten::linear" for event in profile.events()) != is_thin


def test_greedy_equals_transformers(make_engine, model_folder):
    (result,) = generate(make_engine(), [request(temperature=0)])
    want = load_plain(model_folder()).generate(torch.tensor(PROMPTS[0][None]), max_new_tokens=10, do_sample=False)
    assert result.token_ids.tolist() == want[0, -10:].tolist()


def test_a_sample_depends_on_its_seed_and_not_on_the_batch(make_engine):
    requests = [*uneven_requests(), request(temperature=0), request(top_k=5, seed=9)]
    together = tokens_of(generate(make_engine(), requests))
    assert together == tokens_of(generate(make_engine("max_num_seqs=1"), requests))
    assert together == tokens_of(generate(make_engine("max_num_batched_tokens=9"), requests[::-1]))[::-1]
    assert len({tuple(tokens[:2]) for tokens in together[:3]}) == 3


@pytest.mark.parametrize("max_num_seqs", [256, 3, 1])
def test_each_token_is_computed_once(make_engine, max_num_seqs):
    engine, requests = make_engine(f"max_num_seqs={max_num_seqs}"), uneven_requests()
    sizes = record_batches(engine)
    generate(engine, requests[::2] + requests[1::2])
    assert sum(sizes) == sum(map(len, PROMPTS)) + sum(each.params.max_tokens - 1 for each in requests)


def distinct_starts(contexts):
    return distinct_prefixes(list(contexts), [np.zeros(0, int)] * len(contexts))


def held_bytes(decoder):
    saved = [state for page, count in decoder.tree._with_states for state in page.snapshots[count].states.values()]
    return sum(each.nbytes for each in (*decoder.pages.layers, *decoder.states.parts.values(), *saved))


def record_held_bytes(engine):
    step, held = engine.batcher.step, []

    def recording(version):
        finished = step(version)
        held.append(held_bytes(engine.batcher.decoder))
        return finished

    engine.batcher.step = recording
    return held


def two_turns(engine, edit=lambda ids: ids, between=lambda: None):
    """Returns the second turns' requests and results, and the tokens that those computed."""
    first = [
        replace(each, episode=each.request_id, may_go_on=True) for each in [*uneven_requests(), request(max_tokens=1)]
    ]
    second = [
        replace(each, prompt_ids=edit(np.concatenate([each.prompt_ids, result.token_ids, [7, number]])))
        for number, (each, result) in enumerate(zip(first, generate(engine, first), strict=True))
    ]
    between()
    sizes = record_batches(engine)
    return second, generate(engine, second), sum(sizes) - sum(each.params.max_tokens - 1 for each in second)


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen2", "gemma2", "gemma4_text", "gpt_oss", "deepseek_v3"])
@pytest.mark.parametrize("device", DEVICES)
def test_a_turn_prefills_only_what_is_new(make_engine, model_folder, name, device):
    settings = ["max_num_seqs=4", "dtype=fp32"]
    requests, results, prefilled = two_turns(make_engine(*settings, name=name, device=device))
    _, afresh, everything = two_turns(make_engine(*settings, "enable_prefix_caching=false", name=name, device=device))
    assert 2 * len(requests) < prefilled <= 3 * len(requests)  # Some turns begin as others do.
    assert everything == sum(len(each.prompt_ids) for each in requests)
    assert tokens_of(results) == tokens_of(afresh)
    assert_log_probs_match(load_plain(model_folder(name)), requests, results)


@pytest.mark.parametrize("edit", [lambda ids: np.insert(ids, 2, 9), lambda ids: ids[:2]], ids=["rewritten", "cut"])
def test_a_changed_context_reuses_only_what_is_the_same(make_engine, model_folder, edit):
    requests, results, prefilled = two_turns(make_engine(), edit)
    assert_log_probs_match(load_plain(model_folder()), requests, results)
    assert prefilled < sum(map(len, {tuple(each.prompt_ids) for each in requests}))


def test_earlier_turns_are_forgotten_with_their_weights_and_stay_within_the_budget(make_engine, model_folder):
    engine = make_engine(shares_weights=True)
    requests, _, prefilled = two_turns(engine, between=lambda: asyncio.run(engine.load_weights([], version=1)))
    assert prefilled == distinct_starts([each.prompt_ids for each in requests])

    engine = make_engine(f"kv_cache_gib={100 * 256 / 2**30}", "max_num_seqs=2")
    held = record_held_bytes(engine)
    requests, results, prefilled = two_turns(engine)
    assert_log_probs_match(load_plain(model_folder()), requests, results)
    assert max(held) == 96 * 256 and prefilled > 3 * len(requests)


def test_a_finished_sample_gives_its_place_to_a_waiting_one(make_engine):
    engine = make_engine("max_num_seqs=2")
    sizes = record_batches(engine)
    generate(engine, [request(max_tokens=length) for length in (8, 3, 4)])
    assert sizes == [19, 2, 2, 2, 2, 2, 1, 1]


def test_a_request_over_the_budget_names_the_key(make_engine):
    with pytest.raises(EngineError, match=r"rollout\.kv_cache_gib"):
        generate(make_engine("kv_cache_gib=1e-6"), [request()])


def test_stop_tokens_and_strings_end_a_response_and_stay_in_it(make_engine, tokenizer):
    free = request(max_tokens=60, seed=3)
    (whole,) = generate(make_engine(), [free])
    tokens = whole.token_ids.tolist()
    end = next(i for i in range(3, 60) if tokenizer.decode(tokens[i - 2 : i]).isascii())
    stops = [
        {"stop_token_ids": frozenset({999, tokens[4]})},
        {"stop": ("never", tokenizer.decode(tokens[end - 2 : end]))},
    ]
    results = generate(make_engine(), [request(max_tokens=60, seed=3, **stop) for stop in stops])
    assert tokens_of(results) == [tokens[: tokens.index(tokens[4]) + 1], tokens[:end]]
    assert [r.stop_reason for r in (whole, *results)] == [StopReason.LENGTH, StopReason.STOP, StopReason.STOP]


def test_abort_returns_the_tokens_so_far_and_leaves_the_others(make_engine):
    engine, requests = make_engine("max_num_seqs=2"), [request(seed=n) for n in range(4)]
    whole = tokens_of(generate(make_engine(), requests))

    async def scenario():
        calls = [asyncio.create_task(engine.generate(each)) for each in requests]
        await until_tokens(engine, 4)
        await engine.abort([requests[0].request_id, requests[2].request_id])
        calls.pop().cancel()
        await engine.resume()
        return await asyncio.gather(*calls)

    results = asyncio.run(scenario())
    assert tokens_of(results) == [whole[0][:4], whole[1], []]
    assert [r.stop_reason for r in results] == [StopReason.ABORT, StopReason.LENGTH, StopReason.ABORT]
    assert not engine.batcher.decoder.samples


@pytest.mark.parametrize(("shares_weights", "sleeps"), [(True, True), (True, False), (False, True), (False, False)])
def test_a_paused_sample_goes_on_under_new_weights_with_no_stale_cache(
    make_engine, model_folder, shares_weights, sleeps
):
    engine, asked = make_engine(shares_weights=shares_weights), request()
    old, new = load_plain(model_folder()), load_plain(model_folder())
    for parameter in new.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)

    async def scenario():
        call = asyncio.create_task(engine.generate(asked))
        await until_tokens(engine, 4)
        if sleeps:
            await engine.sleep()
            assert not held_bytes(engine.batcher.decoder)
            await engine.wake()
        if shares_weights:
            engine.setup.actor_model.load_state_dict(new.state_dict())
        await engine.load_weights([{name: weight} for name, weight in new.named_parameters()], version=1)
        await engine.resume()
        return await call, await engine.generate(asked)

    mixed, fresh = asyncio.run(scenario())
    before, after = (
        plain_log_probs(model, [asked.prompt_ids], [mixed.token_ids])[0][0].detach() for model in (old, new)
    )
    assert mixed.versions.tolist() == [0] * 4 + [1] * 6
    np.testing.assert_allclose(mixed.log_probs, torch.cat([before[:4], after[4:]]), atol=3e-5)
    assert_log_probs_match(new, [asked], [fresh])
    assert (engine.model is engine.setup.actor_model) == shares_weights


def test_an_incomplete_weight_update_is_refused(make_engine):
    with pytest.raises(EngineError, match="left out"):
        asyncio.run(make_engine().load_weights([{}], version=1))


def test_weights_that_are_not_finite_fail_every_request(make_engine):
    engine = make_engine()
    engine.model.model.norm.weight.data.fill_(torch.nan)
    for _ in range(2):
        with pytest.raises(EngineError, match="not finite"):
            generate(engine, [request(), request()])


def test_gumbel_max_draws_in_proportion_to_the_weights():
    weights, draws = torch.tensor([0.05, 0, 0.3, 0.01, 0.14, 0, 0, 0, 0.2, 0.1, 0.2]), 20_000
    chosen = gumbel_max(3 * weights.expand(draws, -1), [np.random.default_rng(0)] * draws)
    counts = Counter(chosen.tolist())
    for token, chance in enumerate(weights.tolist()):
        assert abs(counts[token] - draws * chance) <= 4 * (draws * chance) ** 0.5


@pytest.mark.parametrize(("top_k", "top_p"), [(-1, 1), (1, 1), (50, 1), (-1, 0.3), (0, 0.999), (50, 0.8), (9999, 1e-9)])
def test_truncation_keeps_what_transformers_keeps(top_k, top_p):
    logits = 2 * torch.randn(5, 3000, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    want = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k if top_k > 0 else 3000)(None, logits))
    assert (truncate(logits.softmax(-1), top_k, top_p) > 0).equal(want.isfinite())


@pytest.mark.skipif(not small_batch_matmul.IS_AVAILABLE, reason="needs MKL on x86")
def test_packed_weights_give_the_same_and_follow_an_update(make_engine, model_folder, monkeypatch):
    monkeypatch.setattr(cpu_matmul, "LEAST_WEIGHTS", 8)
    monkeypatch.setattr(cpu_matmul, "prefers_onednn", lambda: True)
    engine, plain = make_engine(name="qwen2"), load_plain(model_folder("qwen2"))
    requests = [request(max_tokens=12 + n, seed=n) for n in range(4)]
    for version in (1, 2):
        assert_log_probs_match(plain, requests, generate(engine, requests))
        assert [linear._packed is not None for linear in engine._linears] == [True] * 15
        for parameter in plain.parameters():
            parameter.data += 0.05 * torch.randn_like(parameter)
        asyncio.run(engine.load_weights([dict(plain.named_parameters())], version))
