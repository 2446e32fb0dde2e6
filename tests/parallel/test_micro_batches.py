import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpo.attention.prefix_tree import PrefixTree
from hpo.parallel.flops import CostModel
from hpo.parallel.micro_batches import plan_trees, tree_flops
from hpo.plan.passes import Batching
from hpo.retired.micro_batches import plan_micro_batches, prefix_numbers
from tests.support.trees import random_tree_rows

TOKENS = CostModel(token=1)
groups = st.lists(
    st.tuples(st.integers(1, 40), st.lists(st.integers(1, 20), min_size=1, max_size=6)), min_size=1, max_size=6
)


def flatten(shapes):
    return zip(*[(number, prompt, n) for number, (prompt, lengths) in enumerate(shapes) for n in lengths], strict=True)


@given(shapes=groups, budget=st.integers(1, 200), shared=st.booleans(), ranks=st.integers(1, 5))
def test_the_plan_keeps_its_invariants(shapes, budget, shared, ranks):
    prefixes, prompts, responses = flatten(shapes)
    by_rank = plan_micro_batches(prefixes, prompts, responses, Batching(shared, budget), ranks, CostModel(9, 3, 1))
    assert len(by_rank) == ranks and len({len(own) for own in by_rank}) == 1
    plan = [rows for own in by_rank for rows in own]
    assert sorted(row for rows in plan for row in rows) == list(range(len(prefixes)))
    for rows in plan:
        prompt_tokens = {prefixes[row] if shared else row: prompts[row] for row in rows}
        assert len(rows) == 1 or sum(prompt_tokens.values()) + sum(responses[row] for row in rows) <= budget
    for number, (prompt, lengths) in enumerate(shapes):
        if ranks == 1 and shared and prompt + sum(lengths) <= budget:
            assert sum(any(prefixes[row] == number for row in rows) for rows in plan) == 1


@given(shapes=groups, size=st.integers(1, 8), shared=st.booleans(), ranks=st.integers(1, 5))
def test_a_plan_by_rows_keeps_its_invariants(shapes, size, shared, ranks):
    prefixes, prompts, responses = flatten(shapes)
    by_rank = plan_micro_batches(prefixes, prompts, responses, Batching(shared, max_rows=size), ranks)
    assert sorted(row for own in by_rank for rows in own for row in rows) == list(range(len(prefixes)))
    assert len({len(own) for own in by_rank}) == 1 and all(len(rows) <= size for own in by_rank for rows in own)
    assert any(all(own) for own in by_rank)  # No round in which every rank computes a filler.


def test_a_long_group_is_split_as_little_as_the_budget_allows():
    (plan,) = plan_micro_batches([0] * 8, [65536] * 8, [4096] * 8, Batching(True, 90112))
    assert sum(65536 + 4096 * len(rows) for rows in plan) == 163_840


@pytest.mark.parametrize(("ranks", "sizes"), [(1, [[2, 2, 1]]), (2, [[2, 0], [2, 1]]), (6, [[1]] * 5 + [[0]])])
def test_a_fixed_size_counts_rows(ranks, sizes):
    plan = plan_micro_batches(range(5), [9] * 5, [9] * 5, Batching(False, max_rows=2), ranks)
    assert [[len(rows) for rows in own] for own in plan] == sizes


def rows_by_rank(shapes, ranks, costs=TOKENS):
    plan = plan_micro_batches(*flatten(shapes), Batching(True, 10**6), ranks, costs)
    return [[row for rows in own for row in rows] for own in plan]


def test_ranks_are_balanced_by_cost_with_attentions_quadratic_term():
    shapes = [(1, [4000]), *[(1, [1000])] * 12]
    assert sorted(map(len, rows_by_rank(shapes, 2))) == [5, 8]
    assert sorted(map(len, rows_by_rank(shapes, 2, CostModel(token=100, pair=1)))) == [1, 12]


@pytest.mark.parametrize(
    ("shapes", "ranks", "sizes"),
    [
        ([(10, [100] * 4), (10, [104] * 4)], 2, [4, 4]),  # Near enough.
        ([(10, [100] * 8)], 3, [2, 3, 3]),
        ([(10, [100] * 4)] * 3, 2, [6, 6]),
        ([(10_000, [100] * 4)] * 3, 2, [4, 8]),  # The prompt would cost more than the rows that move.
        ([(1000, [100] * 2)] * 3, 4, [0, 2, 2, 2]),  # Splitting one group leaves the others as slow as they were.
    ],
)
def test_a_group_is_split_over_ranks_only_where_that_saves_time(shapes, ranks, sizes):
    assert sorted(map(len, rows_by_rank(shapes, ranks))) == sizes


def test_many_ranks_get_nearly_equal_work():
    random, costs = np.random.default_rng(0), CostModel(1000, 200, 1)
    shapes = [(int(random.integers(100, 2000)), random.integers(1, 8000, 16).tolist()) for _ in range(512)]
    prefixes, prompts, responses = flatten(shapes)
    work = [
        sum(costs.of_prompt(p) for _, p in {(prefixes[row], prompts[row]) for row in rows})
        + sum(costs.of_response(prompts[row], responses[row]) for row in rows)
        for rows in rows_by_rank(shapes, 256, costs)
    ]
    assert max(work) < 1.1 * np.mean(work)


def test_rows_share_a_prefix_when_group_and_tokens_are_the_same():
    prompts = [np.array([1, 2]), np.array([1, 2]), np.array([1, 3]), np.array([1, 2])]
    assert prefix_numbers("aaab", prompts) == [0, 0, 1, 2]


@given(seed=st.integers(0, 999), depth=st.sampled_from([0, 50]), budget=st.integers(1, 300), ranks=st.integers(1, 5))
def test_a_cut_tree_keeps_the_invariants(seed, depth, budget, ranks):
    rows = random_tree_rows(seed, rows=20, depth=depth)
    whole, predicted = PrefixTree.of(rows.prompts, rows.responses), [*map(len, rows.responses)]
    plan = plan_trees(whole, predicted, Batching(True, budget), ranks, CostModel(9, 3, 1))
    assert len(plan) == ranks and len({len(own) for own in plan}) == 1
    assert all(any(len(tree.rows) for tree in members) for members in zip(*plan, strict=True))
    trees = [tree for own in plan for tree in own]
    assert sorted(row for tree in trees for row in tree.rows) == list(range(len(predicted)))
    assert all(tree.tokens <= budget or len(tree.rows) == 1 for tree in trees)
    assert ranks > 1 or whole.tokens > budget or len(trees) == 1


def with_a_system_prompt(groups, system=2000, samples=8):
    random = np.random.default_rng(0)
    prompts = [np.repeat([0, group + 1], [system, 100]) for group in range(groups) for _ in range(samples)]
    responses = [np.full(random.integers(50, 400), -row) for row in range(len(prompts))]
    return PrefixTree.of(prompts, responses), [*map(len, responses)]


def test_a_system_prompt_is_computed_once_in_each_micro_batch_and_groups_stay_whole():
    whole, predicted = with_a_system_prompt(64)
    (trees,) = plan_trees(whole, predicted, Batching(True, 16384), 1, TOKENS)
    assert len(trees) == np.ceil((whole.tokens - 2000) / (16384 - 2000))
    assert sum(tree.tokens for tree in trees) == whole.tokens + 2000 * (len(trees) - 1)


@pytest.mark.parametrize(("groups", "ranks"), [(4, 2), (9, 8), (64, 8), (70, 8), (512, 64)])
def test_ranks_that_share_a_system_prompt_hardly_wait_for_each_other(groups, ranks):
    (whole, predicted), costs = with_a_system_prompt(groups), CostModel(5000, 500, 1)
    plan = plan_trees(whole, predicted, Batching(True, 16384), ranks, costs)
    work = np.array([[tree_flops(tree, predicted, costs) for tree in own] for own in plan])
    assert work.max(0).sum() < 1.1 * work.mean(0).sum()


def test_a_trees_flops_count_each_token_and_each_pair_once():
    tree = PrefixTree.of([np.arange(3)] * 2, [np.array([7, 7]), np.array([8])])
    assert tree_flops(tree, [2, 0], CostModel(1000, 100, 1)) == 6 * 1000 + 2 * 100 + (1 + 2 + 3 + 4 + 5 + 4)


@given(lengths=st.lists(st.integers(1, 400), min_size=1), budget=st.integers(1, 2000), ranks=st.integers(1, 3))
def test_padded_rows_keep_to_the_budget_and_to_their_limit(lengths, budget, ranks):
    batching = Batching(True, budget).unpacked(pads_up_to=300)
    plan = plan_trees(PrefixTree.unshared(lengths), lengths, batching, ranks, TOKENS)
    assert sorted(row for own in plan for tree in own for row in tree.rows) == list(range(len(lengths)))
    for together in (tree.lengths for own in plan for tree in own if len(tree.rows) > 1):
        assert len(together) * max(together) <= budget and max(together) <= 300
        assert min(together) >= min(0.75 * max(together), max(together) - 32)
