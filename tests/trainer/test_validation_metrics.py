from itertools import combinations, product
from statistics import fmean, pstdev

import numpy as np
import pytest

from hpo.trainer.validation_metrics import pass_at_k, validation_metrics


def test_accuracy_is_the_core_variable_where_a_source_has_it():
    prompts = [[{"reward": 1.0}], [{"reward": 0.0}], [{"reward": -1.0, "acc": False, "pred": "3"}], []]
    assert validation_metrics(["a", "a", "b", "b"], prompts, n=1) == {
        "val-core/a/reward/mean@1": 0.5,
        "val-core/b/acc/mean@1": 0.0,
        "val-aux/b/reward/mean@1": -1.0,
    }


def test_several_samples_give_the_bootstraps_limits():
    values, answers = [1.0, 0.25, 0.25, 0.25, 0.0], ["right", "x", "x", "x", "y"]
    metrics = validation_metrics(["s"], [[{"reward": v, "pred": a} for v, a in zip(values, answers, strict=True)]], n=5)
    for k, (name, pick) in product((2, 4, 5), {"best": max, "worst": min}.items()):
        draws = [pick(draw) for draw in product(values, repeat=k)]
        section = "val-core" if (name, k) == ("best", 5) else "val-aux"
        assert metrics[f"{section}/s/reward/{name}@{k}/mean"] == pytest.approx(fmean(draws))
        assert metrics[f"{section}/s/reward/{name}@{k}/std"] == pytest.approx(pstdev(draws))
    votes = [max(draw, key=draw.count) for draw in product(values, repeat=5)]
    assert metrics["val-core/s/reward/maj@5/mean"] == pytest.approx(fmean(votes), abs=0.03)
    assert metrics["val-aux/s/reward/std@5"] == pytest.approx(pstdev(values))
    assert [metrics[f"val-core/s/reward/pass@{k}"] for k in (1, 2, 4, 5)] == pytest.approx([0.2, 0.4, 0.8, 1])


@pytest.mark.parametrize("k", range(1, 7))
def test_pass_at_k_is_the_share_of_subsets_with_a_success(k):
    values = [1, -1, 1, -1, -1, -1]
    assert pass_at_k(np.array(values), k) == pytest.approx(fmean(1 in subset for subset in combinations(values, k)))
