"""The torch engine's paged cache: what it reuses, what it admits, and that neither changes a sample."""

from dataclasses import replace

import numpy as np
import pytest

from hpo.engines.torch_engine.kv_cache import KVPages
from hpo.engines.torch_engine.page_tree import PageTree
from tests.engines.test_torch_engine import (
    assert_log_probs_match,
    distinct_starts,
    generate,
    record_batches,
    record_held_bytes,
    request,
    tokens_of,
)
from tests.support.plain import load_plain

SYSTEM = np.arange(100, 143)


def budget_of(tokens):
    return f"kv_cache_gib={tokens * 256 / 2**30}"  # The tiny Llama keeps 256 bytes of a token.


@pytest.mark.parametrize("seed", range(20))
def test_each_path_reads_its_own_tokens_whatever_comes_and_goes(seed):
    """In place of a key, the storage holds a hash of the token and of all before it."""
    draw, tree, storage = np.random.default_rng(seed), PageTree(4, most_pages=24), np.zeros((24, 4), np.int64)
    running, seen = {}, [[]]

    def hashes(ids):
        return [hash(tuple(ids[: end + 1])) for end in range(len(ids))]

    def extend(path, ids):
        known = path.length
        if tree.extend(path, ids[known:]):
            storage[tuple(tree.places(path)[:, known:])] = hashes(ids)[known:]
            running[path] = ids
            seen.append(ids)

    for _ in range(300):
        if draw.random() < 0.3:
            earlier = seen[draw.integers(len(seen))]
            ids = [*earlier[: draw.integers(30)], *draw.integers(3, size=draw.integers(1, 7)).tolist()]
            path = tree.match(np.array(ids), None, needs_states=False)
            assert path.length >= max((_common(ids[:-1], other) for other in running.values()), default=0)
            if tree.spare_pages(path, len(ids) - path.length) >= 0:
                tree.hold(path)
                extend(path, ids)
                assert path in running
        for path, ids in list(running.items()):
            extend(path, [*ids, int(draw.integers(3))])
            if draw.random() < 0.1:
                if draw.random() < 0.5:
                    tree.keep_turn(str(draw.integers(5)), path)
                tree.release(path, draw.integers(path.length + 1))
                del running[path]
        if running:
            reads, (sources, targets) = tree.arrange(list(running))
            storage[targets] = storage[sources]
            assert [slot for call in reads.calls for slot in call] == sorted(set(reads.slots))
            read = np.concatenate([storage[slot, :n] for slot, n in zip(reads.slots, reads.counts, strict=True)])
            assert read.tolist() == [each for ids in running.values() for each in hashes(ids)]
    assert tree.capacity == 24


def _common(one, other):
    return next((n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


@pytest.mark.parametrize("name", ["llama", "gpt_oss"])
@pytest.mark.parametrize("max_num_seqs", [256, 2])
def test_what_groups_begin_with_is_prefilled_and_stored_once(make_engine, model_folder, name, max_num_seqs):
    prompts = [np.concatenate([SYSTEM, [n // 2] * 3, [50 + n] * 6]) for n in range(4)]
    requests = [request(prompt, 5, seed=seed) for prompt in prompts for seed in range(3)]
    engine, plain = (
        make_engine(f"max_num_seqs={max_num_seqs}", f"enable_prefix_caching={on}", name=name) for on in (True, False)
    )
    sizes, plain_sizes = record_batches(engine), record_batches(plain)
    results = generate(engine, requests)
    assert_log_probs_match(load_plain(model_folder(name)), requests, results)
    assert tokens_of(results) == tokens_of(generate(plain, requests))
    assert (sum(sizes), sum(plain_sizes)) == (distinct_starts(prompts) + 12 * 4, 4 * 52 + 12 * 4)
    assert engine.batcher.decoder.pages.slots < 0.75 * plain.batcher.decoder.pages.slots or max_num_seqs == 2


def test_a_long_prompt_and_a_high_cap_do_not_shrink_the_batch(make_engine):
    engine, stops = make_engine(budget_of(700)), frozenset(range(0, 260, 4))
    requests = [request(np.arange(250), 300, stop_token_ids=stops)]
    requests += [request(np.array([n, n]), 300, seed=n, stop_token_ids=stops) for n in range(1, 16)]
    sizes = record_batches(engine)
    results = generate(engine, requests)
    assert sizes[0] == 250 + 15 * 2 and len(sizes) == max(len(result.token_ids) for result in results)


@pytest.mark.parametrize(("name", "tokens"), [("llama", 128), ("mistral", 128), ("qwen3_next", 120)])
def test_samples_that_lose_their_pages_go_on_unchanged(make_engine, model_folder, name, tokens):
    wants_experts = name == "qwen3_next"
    requests = [
        replace(request(np.append(SYSTEM[:13], n // 2), 60, seed=n), wants_experts=wants_experts) for n in range(6)
    ]
    tight, roomy = make_engine(budget_of(tokens), name=name), make_engine(name=name)
    sizes, roomy_sizes, held = record_batches(tight), record_batches(roomy), record_held_bytes(tight)
    results, wanted = generate(tight, requests), generate(roomy, requests)
    assert tokens_of(results) == tokens_of(wanted) and sum(sizes) > sum(roomy_sizes) and max(held) <= tokens * 256
    assert_log_probs_match(load_plain(model_folder(name)), requests, results)
    for got, want in zip(results, wanted, strict=True) if wants_experts else ():
        np.testing.assert_array_equal(np.sort(got.experts), np.sort(want.experts))


@pytest.mark.parametrize("new_tokens", [2, 36])
def test_a_sample_that_fits_only_in_full_pages_gets_them(make_engine, model_folder, new_tokens):
    engine = make_engine(budget_of(48))
    for length in range(1, 5):  # Each leaves a page of which later contexts see one token.
        generate(engine, [replace(request(np.append(SYSTEM[:length], 0), 1), episode="a", may_go_on=True)])
    asked = [request(SYSTEM[: 44 - new_tokens], new_tokens)]
    assert_log_probs_match(load_plain(model_folder()), asked, generate(engine, asked))


def test_the_cache_is_seldom_copied(make_engine, monkeypatch):
    engine, copied = make_engine(), []
    resize, move = KVPages.resize, KVPages.move
    monkeypatch.setattr(KVPages, "resize", lambda own, n: copied.append(own.slots * (n != own.slots)) or resize(own, n))
    monkeypatch.setattr(KVPages, "move", lambda own, old, new: copied.append(len(old)) or move(own, old, new))
    generate(engine, [request(SYSTEM + n // 4, 100 + 10 * n, seed=n) for n in range(8)])
    assert sum(copied) < 7 * engine.batcher.decoder.pages.slots  # Gathering them would copy each about 100 times.


def test_an_earlier_batch_changes_no_bit_of_a_later_one(make_engine):
    used, requests = make_engine(), [request(np.append(SYSTEM, n), seed=n) for n in range(3)]
    generate(used, [request(np.append(SYSTEM, [9] * 30), 40)])
    for got, want in zip(generate(used, requests), generate(make_engine(), requests), strict=True):
        assert got.log_probs.tobytes() == want.log_probs.tobytes()
