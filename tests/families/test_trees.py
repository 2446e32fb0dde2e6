"""On random trees, however they are cut, each family has the gradient of transformers' eager attention, row by row."""

import numpy as np
import pytest
import torch

from hpo.attention.prefix_tree import PrefixTree
from hpo.models.loading import enable_gradient_checkpointing
from hpo.models.token_models import Rows
from hpo.parallel.flops import CostModel
from hpo.parallel.micro_batches import plan_trees
from hpo.plan.passes import Batching
from hpo.seeding import derive_seed
from tests.support import tiny
from tests.support.families import policy, results
from tests.support.plain import assert_same_gradient, load_plain, plain_log_probs, relative_error
from tests.support.trees import distinct_prefixes, random_tree_rows


def in_micro_batches(model, rows, budget):
    """The log-probs and the entropies, from as many passes as the budget needs."""
    whole, outputs = PrefixTree.of(rows.prompts, rows.responses), torch.zeros(2, *rows.mask.shape)
    (trees,) = plan_trees(whole, [*map(len, rows.responses)], Batching(True, budget), 1, CostModel(1))
    for tree in trees:
        own = np.sort(tree.rows)
        texts = ([part[row] for row in own] for part in (rows.prompts, rows.responses))
        outputs[:, own] = torch.stack(model(Rows(*texts, tree.renumbered(), rows.mask[own]), 0.7))
    return list(outputs), len(trees)


@pytest.mark.parametrize("name", tiny.PACKED_MODELS)
@pytest.mark.parametrize("shape", [{"rows": 14, "longest_run": 80}, {"rows": 6, "depth": 50}], ids=["wide", "deep"])
def test_the_gradient_is_that_of_separate_rows(model_folder, name, shape):
    fast, plain = policy(model_folder(name)), load_plain(model_folder(name))
    rows = random_tree_rows(derive_seed(name), **shape)
    want, want_gradient = results(plain, plain_log_probs(plain, rows.prompts, rows.responses, 0.7), rows)
    least = distinct_prefixes(rows.prompts, rows.responses)
    for budget in (10**6, least * 2 // 3):
        outputs, passes = in_micro_batches(fast, rows, budget)
        got, got_gradient = results(fast.model, outputs, rows)
        assert relative_error(got, want) <= 1e-5
        assert_same_gradient(got_gradient, want_gradient)
        assert passes > 1 if budget < least else fast.tokens_computed <= 1.05 * least
        enable_gradient_checkpointing(fast.model)
