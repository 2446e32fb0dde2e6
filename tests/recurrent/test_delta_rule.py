"""The delta rule on sequences and on trees equals its definition, applied to one token after another."""

from itertools import accumulate, pairwise

import numpy as np
import pytest
import torch
from torch.nn.functional import conv1d, pad
from transformers.models.qwen3_next.modeling_qwen3_next import torch_recurrent_gated_delta_rule

from hpo.attention.packing import Segment
from hpo.recurrent import tree
from hpo.recurrent.delta_rule import gated_delta_rule
from hpo.recurrent.sequences import Sequences
from hpo.recurrent.torch_form import delta_rule_step
from hpo.recurrent.tree import TreeRecurrence
from tests.support.plain import relative_error

CPU = torch.device("cpu")
KEY_HEADS, HEADS, KEY_SIZE, VALUE_SIZE = 2, 4, 8, 6


def random_inputs(tokens, strongest_decay=0.1):
    """Queries, keys, values, log decays and betas."""
    torch.manual_seed(0)
    query, key = torch.randn(2, tokens, KEY_HEADS, KEY_SIZE)
    value, (decay, beta) = torch.randn(tokens, HEADS, VALUE_SIZE), torch.rand(2, tokens, HEADS)
    return [each.requires_grad_() for each in (query, key, value, -strongest_decay * decay**4, beta)]


def random_states(count):
    return torch.randn(count, HEADS, KEY_SIZE, VALUE_SIZE, requires_grad=True)


def by_transformers(inputs, state):
    query, key = (part.repeat_interleave(HEADS // KEY_HEADS, dim=1) for part in inputs[:2])
    parts = [part[None] for part in (query, key, *inputs[2:])]
    output, state = torch_recurrent_gated_delta_rule(
        *parts, initial_state=state, output_final_state=True, use_qk_l2norm_in_kernel=True
    )
    return output[0], state


def assert_same_results(got, want, inputs):
    """Compare the results, and each input's gradient under a loss that weighs all of them differently."""
    weights = [torch.randn_like(each) for each in want]
    gradients = [torch.autograd.grad(results, inputs, weights) for results in (got, want)]
    for mine, exact in zip([*got, *gradients[0]], [*want, *gradients[1]], strict=True):
        assert relative_error(mine, exact) <= 1e-5


@pytest.mark.parametrize("strongest_decay", [0.1, 100.0])
@pytest.mark.parametrize("lengths", [[1], [64], [3, 130, 1, 65, 64], [1] * 9 + [40]])
def test_sequences_continue_from_their_own_states(lengths, strongest_decay):
    inputs, states = random_inputs(sum(lengths), strongest_decay), random_states(len(lengths))
    got = gated_delta_rule(*inputs, Sequences(lengths, CPU), states)
    spans = pairwise(accumulate(lengths, initial=0))
    want = [by_transformers([x[a:b] for x in inputs], state[None]) for (a, b), state in zip(spans, states, strict=True)]
    assert_same_results(got, [torch.cat(parts) for parts in zip(*want, strict=True)], [*inputs, states])


def test_a_step_advances_each_sequence_by_one_token():
    inputs, states = random_inputs(5), random_states(5)
    want = [by_transformers([part[n : n + 1] for part in inputs], states[n : n + 1]) for n in range(5)]
    want = [torch.cat(parts) for parts in zip(*want, strict=True)]
    assert_same_results(delta_rule_step(*inputs, states), want, [*inputs, states])


@pytest.mark.parametrize("lengths", [[], [3, 0]])
def test_a_sequence_needs_a_token(lengths):
    with pytest.raises(ValueError, match="at least one"):
        Sequences(lengths, CPU)


@pytest.mark.parametrize("lengths", [[8192], [1] * 500 + [4096], [5] * 64, [65] * 64])
def test_short_sequences_are_not_padded_to_a_long_one(lengths):
    chunks = Sequences(lengths, CPU).chunks
    assert sum(chunks.per_step) * chunks.size <= 1.5 * sum(lengths) + 64
    assert len(chunks.per_step) == -(-max(lengths) // chunks.size)
    assert chunks.size == 64 or len(lengths) > 1


def chains_from(lengths, follows):
    """Segments of these lengths, each after the given packed token, and for each token the path from its root."""
    segments, paths = [], []
    for (start, stop), before in zip(pairwise(accumulate(lengths, initial=0)), follows, strict=True):
        own = range(start, stop)
        segments.append(Segment(own, own, range(0) if before is None else range(before, before + 1)))
        paths += [[*([] if before is None else paths[before]), *range(start, token + 1)] for token in own]
    return segments, paths


def random_chains(seed):
    """Chains of 1 to 9 tokens that start a row, or follow any token before them, or one of the last few."""
    random = np.random.default_rng(seed)
    lengths = random.choice([1, 1, 2, 3, 9], size=14).tolist()
    follows = [
        None if not start or random.random() < 0.15 else int(random.integers(max(start - 4, 0) * (seed % 2), start))
        for start in accumulate(lengths[:-1], initial=0)
    ]
    return chains_from(lengths, follows)


@pytest.mark.parametrize("seed", range(6))
def test_each_token_of_a_tree_continues_from_its_own_path(seed):
    segments, paths = random_chains(seed)
    inputs = random_inputs(len(paths))
    outputs, states = [], []
    for token, path in enumerate(paths):
        output, state = by_transformers([x[token : token + 1] for x in inputs], states[path[-2]] if path[1:] else None)
        outputs.append(output)
        states.append(state)
    assert_same_results([TreeRecurrence(segments, CPU).delta_rule(*inputs, 0)], [torch.cat(outputs)], inputs)


@pytest.mark.parametrize("width", [1, 3, 4])
@pytest.mark.parametrize("seed", range(4))
def test_a_convolution_reads_each_tokens_own_path(seed, width):
    segments, paths = random_chains(seed)
    torch.manual_seed(0)
    inputs, weight, bias = (torch.randn(shape, requires_grad=True) for shape in ((len(paths), 5), (5, width), (5,)))
    want = [conv1d(pad(inputs[path].T, (width - 1, 0)), weight[:, None], bias, groups=5)[:, -1] for path in paths]
    got = TreeRecurrence(segments, CPU).convolve(inputs, weight, bias, 0)
    assert_same_results([got], [torch.stack(want)], [inputs, weight, bias])


def test_the_gradients_of_many_branches_add_up_in_float32():
    segments, paths = chains_from([1] * 601, [None] + [0] * 600)
    inputs = torch.ones(len(paths), 2, dtype=torch.bfloat16, requires_grad=True)
    weight = torch.tensor([[1, 0], [1, 0]], dtype=torch.bfloat16)
    TreeRecurrence(segments, CPU).convolve(inputs, weight, None, 0).sum().backward()
    assert inputs.grad[0].tolist() == [600, 600]  # A running sum in bfloat16 stops at 256.


@pytest.mark.parametrize(
    ("lengths", "follows", "calls"),
    [
        ([5, 7, 2], [None] * 3, [[5, 7, 2]]),
        ([5, 3, 4, 6, 1, 2], [None, 4, 4, None, 17, 17], [[5, 6], [3, 4, 1, 2]]),
        ([9, 2, 3, 1], [None, 2, 5, 5], [[3], [3], [3, 2, 3, 1]]),
    ],
    ids=["rows that share nothing", "two groups", "a trunk with branches"],
)
def test_inner_nodes_run_by_level_and_all_leaves_together(monkeypatch, lengths, follows, calls):
    seen = []

    def recording(*arguments, wants_states):
        seen.append((arguments[5].lengths.tolist(), wants_states))
        return gated_delta_rule(*arguments, wants_states)

    monkeypatch.setattr(tree, "gated_delta_rule", recording)
    TreeRecurrence(chains_from(lengths, follows)[0], CPU).delta_rule(*random_inputs(sum(lengths)), 0)
    assert seen == [(call, call is not calls[-1]) for call in calls]
