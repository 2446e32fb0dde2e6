"""Attention over a tree equals softmax with an explicit mask, on every kernel, with little work to spare."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hpo.attention import calls
from hpo.attention.blocks import blocks_of
from hpo.attention.kernels import CPU_FLASH, PRODUCTS, TORCH_FLASH
from hpo.attention.merging import TreeAttention
from hpo.parallel.ring import deal_segments
from tests.support.attention import CPU, ManyBlocks, dense_attention, pack_groups, pack_texts, visible_pairs
from tests.support.trees import random_texts

trees = st.builds(random_texts, st.integers(0, 999), rows=st.integers(4, 9), depth=st.sampled_from([0, 0, 7]))
windows = st.none() | st.integers(1, 16)
KERNELS = pytest.mark.parametrize("kernel", [CPU_FLASH, PRODUCTS, ManyBlocks()], ids=lambda kernel: kernel.name)


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(calls, "_TILE", 5)


def assert_equals_a_dense_mask(attend, texts, window, softcap, has_sinks, value_size):
    packed, generator = pack_texts(texts), torch.Generator().manual_seed(0)
    tokens = len(packed.input_ids)
    shapes = (tokens, 4, 8), (tokens, 2, 8), (tokens, 2, value_size), (4,), (tokens, 4, value_size)
    q, k, v, sinks, upstream = (
        torch.randn(shape, dtype=torch.float64, generator=generator, requires_grad=True) for shape in shapes
    )
    sinks, leaves = (sinks, (q, k, v, sinks)) if has_sinks else (None, (q, k, v))
    got = attend(packed.segments, q, k, v, 0.3, window, 0, softcap, sinks)
    want = dense_attention(q, k, v, visible_pairs(packed, window), 0.3, softcap, sinks)
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(output, leaves, upstream) for output in (got, want)))


@KERNELS
@given(texts=trees, window=windows, capped=st.booleans(), has_sinks=st.booleans(), values=st.sampled_from([8, 5, 11]))
def test_outputs_and_gradients_equal_a_dense_mask(kernel, texts, window, capped, has_sinks, values):
    def attend(segments, *arguments):
        return TreeAttention(segments, kernel)(*arguments)

    assert_equals_a_dense_mask(attend, texts, window, 0.7 if capped and kernel.has_softcap else None, has_sinks, values)


@KERNELS
@given(texts=trees, window=windows, ranks=st.integers(2, 4), has_sinks=st.booleans())
def test_the_rings_pieces_add_up_to_a_dense_mask(kernel, texts, window, ranks, has_sinks):
    def attend(segments, q, *others):
        dealt = deal_segments(segments, ranks)
        places = [[place for piece in pieces for place in piece.own[-len(piece.queries) :]] for pieces in dealt]
        assert max(map(len, places)) - min(map(len, places)) <= 1
        parts = [TreeAttention(pieces, kernel)(q[own], *others) for pieces, own in zip(dealt, places, strict=True)]
        return torch.cat(parts)[np.argsort(np.concatenate(places))]

    assert_equals_a_dense_mask(attend, texts, window, None, has_sinks, 8)


@given(seed=st.integers(0, 999), window=windows)
def test_the_blocks_of_a_deep_tree_hold_each_visible_pair_once(seed, window):
    packed = pack_texts(random_texts(seed, rows=20, depth=50))
    counts = np.zeros([len(packed.input_ids)] * 2, dtype=int)
    for block in blocks_of(packed.segments, window):
        ones = np.ones((len(block.queries), len(block.keys)), dtype=int)
        counts[np.ix_(block.queries, block.keys)] += (
            np.triu(np.tril(ones), 1 - (window or 999)) if block.causal else ones
        )
    assert (counts == visible_pairs(packed, window).numpy()).all()


def test_a_soft_cap_is_refused_by_a_kernel_that_lacks_it():
    q = torch.zeros(3, 1, 8)
    with pytest.raises(ValueError, match="soft cap cannot be applied by the CPU kernel"):
        TreeAttention(pack_groups([(2, [1])]).segments, CPU_FLASH)(q, q, q, 1.0, None, 0, softcap=2.0)


def test_the_rings_ranks_get_equal_causal_work():
    packed = pack_groups([(8192, [4000, 100, 900]), (77, [3000])])
    pairs = [
        sum(int((packed.position_ids[piece.own[-len(piece.queries) :]] + 1).sum()) for piece in pieces)
        for pieces in deal_segments(packed.segments, 4)
    ]
    assert max(pairs) < 1.005 * min(pairs)


def size(index):
    return index.stop - index.start if isinstance(index, slice) else len(index)


@pytest.mark.parametrize(("window", "slack"), [(None, 1.001), (2048, 1.3)])
def test_the_cpus_calls_cover_little_more_than_the_real_pairs(window, slack, monkeypatch):
    monkeypatch.undo()
    packed = pack_groups([(16384, [1024] * 8)])
    real = np.minimum(packed.position_ids.numpy() + 1, window or np.inf).sum()
    covered = sum(
        size(call.queries) * size(call.keys) / (2 if call.causal and not call.window else 1)
        for call in TreeAttention(packed.segments, CPU_FLASH).calls(CPU_FLASH, window, CPU)
    )
    assert real / 1.001 <= covered <= real * slack


def gpu_work(packed, window=None):
    """The number of calls in a layer on a GPU, and the number of keys that they read for each token."""
    made = TreeAttention(packed.segments, TORCH_FLASH).calls(TORCH_FLASH, window, CPU)
    return len(made), sum(size(call.keys) for call in made) / len(packed.input_ids)


@pytest.mark.parametrize(("window", "most_calls"), [(None, 2), (128, 9), (4096, 9)])
def test_a_prompts_keys_are_not_copied_for_each_response(window, most_calls):
    count, keys = gpu_work(pack_groups([(8192, np.random.default_rng(0).integers(1, 64, 64))]), window)
    assert count <= most_calls and keys < 2


def test_rows_that_share_nothing_take_one_call_and_no_copy():
    packed = pack_groups([(50, [9]), (7, [300]), (1, [1])])
    (call,) = TreeAttention(packed.segments, TORCH_FLASH).calls(TORCH_FLASH, 64, CPU)
    assert call.queries == call.keys == slice(0, 368)


def test_an_episode_of_fifty_turns_takes_a_few_calls():
    trunk = np.arange(100 + 50 * 40)
    packed = pack_texts([np.append(trunk[: 100 + turn * 40], np.full(200, -1)) for turn in range(50)])
    count, keys = gpu_work(packed)
    assert len(packed.input_ids) == 100 + 49 * 40 + 50 * 200 and count <= 7 and keys < 1.5
