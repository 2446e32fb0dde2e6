import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from hpo.config.passes import Batching
from hpo.models.micro_batches import plan_micro_batches, prefix_numbers
from hpo.models.packing import pack

groups = st.lists(
    st.tuples(st.integers(1, 40), st.lists(st.integers(1, 20), min_size=1, max_size=6)), min_size=1, max_size=6
)


def flatten(shapes):
    return zip(*[(number, prompt, n) for number, (prompt, lengths) in enumerate(shapes) for n in lengths], strict=True)


@given(shapes=groups, budget=st.integers(1, 200), shared=st.booleans())
def test_the_plan_keeps_its_invariants(shapes, budget, shared):
    prefixes, prompts, responses = flatten(shapes)
    plan = plan_micro_batches(prefixes, prompts, responses, Batching(shared, budget))
    assert sorted(row for rows in plan for row in rows) == list(range(len(prefixes)))
    for rows in plan:
        prompt_tokens = {prefixes[row] if shared else row: prompts[row] for row in rows}
        assert len(rows) == 1 or sum(prompt_tokens.values()) + sum(responses[row] for row in rows) <= budget
    for number, (prompt, lengths) in enumerate(shapes):
        if shared and prompt + sum(lengths) <= budget:
            assert sum(any(prefixes[row] == number for row in rows) for rows in plan) == 1


def test_a_long_group_is_split_as_little_as_the_budget_allows():
    plan = plan_micro_batches([0] * 8, [65536] * 8, [4096] * 8, Batching(True, 90112))
    assert sum(65536 + 4096 * len(rows) for rows in plan) == 163_840


def test_a_fixed_size_counts_rows():
    assert plan_micro_batches(range(5), [9] * 5, [9] * 5, Batching(False, max_rows=2)) == [[0, 1], [2, 3], [4]]


def test_rows_share_a_prefix_when_group_and_tokens_are_the_same():
    prompts = [np.array([1, 2]), np.array([1, 2]), np.array([1, 3]), np.array([1, 2])]
    assert prefix_numbers("aaab", prompts) == [0, 0, 1, 2]


@given(shapes=groups, order=st.randoms(use_true_random=False))
def test_each_response_token_is_predicted_from_the_token_before_it(shapes, order):
    rows = [
        (np.arange(p) + 1000 * g, np.arange(n) + 10_000 * (i + 1), g)
        for i, (g, p, n) in enumerate(zip(*flatten(shapes), strict=True))
    ]
    order.shuffle(rows)
    packed = pack(*zip(*rows, strict=True), torch.device("cpu"))
    assert len(packed.input_ids) == sum(prompt + sum(lengths) for prompt, lengths in shapes)
    assert packed.input_ids[packed.predictors].tolist() == [t for p, r, _ in rows for t in [p[-1], *r[:-1]]]
    assert packed.position_ids[packed.predictors].tolist() == [
        len(p) - 1 + i for p, r, _ in rows for i in range(len(r))
    ]
