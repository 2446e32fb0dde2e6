"""The tree of a batch, and its layout as one sequence."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpo.attention.packing import pack
from hpo.attention.prefix_tree import PrefixTree
from tests.support.attention import CPU, pack_groups, pack_texts, visible_pairs
from tests.support.trees import distinct_prefixes, random_tree_rows

batches = st.builds(
    random_tree_rows,
    st.integers(0, 999),
    rows=st.integers(4, 30),
    depth=st.sampled_from([0, 5, 50]),
    longest_run=st.sampled_from([12, 400]),
    vocabulary=st.sampled_from([2, 70_000]),
)


def texts_of(rows):
    return [np.concatenate(row).tolist() for row in zip(rows.prompts, rows.responses, strict=True)]


@given(rows=batches, order=st.randoms(use_true_random=False))
def test_a_tree_and_its_subtrees_keep_their_invariants(rows, order):
    whole, texts = PrefixTree.of(rows.prompts, rows.responses), texts_of(rows)
    assert sorted(whole.rows) == list(range(len(texts)))
    assert 1 <= whole.tokens / distinct_prefixes(rows.prompts, rows.responses) < 1.05
    for tree in (whole, whole.subtree(order.sample(range(len(texts)), 3))):
        assert tree.shared[0] == 0 and tree.lengths.tolist() == [len(texts[row]) for row in tree.rows]
        for before, row, shared in zip(tree.rows, tree.rows[1:], tree.shared[1:], strict=False):
            assert texts[before][:shared] == texts[row][:shared] and shared <= min(len(texts[before]), len(texts[row]))


@given(rows=batches)
def test_each_row_lies_along_a_path_and_each_token_is_predicted_from_the_one_before(rows):
    tree, texts = PrefixTree.of(rows.prompts, rows.responses), texts_of(rows)
    packed = pack(rows.prompts, rows.responses, tree, CPU)
    assert len(packed.input_ids) == tree.tokens
    assert [place for segment in packed.segments for place in segment.own] == list(range(tree.tokens))
    predictors = []
    for row, (text, prompt) in enumerate(zip(texts, rows.prompts, strict=True)):
        places = packed.places(row)
        assert packed.input_ids[places].tolist() == text
        assert packed.position_ids[places].tolist() == list(range(len(text)))
        predictors += places[len(prompt) - 1 : -1].tolist()
    assert packed.predictors.tolist() == predictors
    assert max(len(segment.context) for segment in packed.segments) <= np.log2(len(texts))


@given(seed=st.integers(0, 999))
def test_the_tokens_that_see_a_key_are_one_range_that_starts_at_it(seed):
    rows = random_tree_rows(seed, depth=8)
    for key, seen_by in enumerate(visible_pairs(pack(rows.prompts, rows.responses, rows.prefixes, CPU), None).T):
        assert seen_by[key : key + seen_by.sum()].all()


def test_only_rows_with_equal_labels_share_tokens():
    prompts, responses = [np.arange(5)] * 3, [np.arange(2)] * 3
    assert [PrefixTree.of(prompts, responses, labels).tokens for labels in ("aaa", "aba", "abc")] == [7, 14, 21]


@pytest.mark.parametrize(("run", "is_shared"), [(1, False), (15, False), (16, True), (300, True)])
def test_a_run_is_shared_only_where_it_is_worth_another_call(run, is_shared):
    assert len(pack_groups([(run, [1000] * 4)]).input_ids) == 4000 + run * (1 if is_shared else 4)


def test_a_tree_deeper_than_pythons_stack_is_packed():
    trunk = np.arange(1500)
    assert len(pack_texts([np.append(trunk[:depth], -1) for depth in range(1, 1501)]).input_ids) == 3000


def test_an_empty_prompt_is_refused():
    with pytest.raises(ValueError, match="needs at least one token"):
        pack([np.arange(0)], [np.arange(3)], [0], CPU)
