"""The planner of earlier releases, in which rows share only whole prompts, on top of today's."""

from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from hpo.attention.prefix_tree import PrefixTree
from hpo.parallel.flops import CostModel
from hpo.parallel.micro_batches import plan_trees
from hpo.plan.passes import Batching

_TOKENS = CostModel(token=1)


def prefix_numbers(uids: Iterable[Hashable], prompts: Iterable[np.ndarray]) -> list[int]:
    numbers: dict[tuple[Hashable, bytes], int] = {}
    texts = (np.asarray(prompt, dtype=np.int64).tobytes() for prompt in prompts)
    return [numbers.setdefault(pair, len(numbers)) for pair in zip(uids, texts, strict=True)]


def plan_micro_batches(
    prefixes: Sequence[int],
    prompt_lengths: Sequence[int],
    response_lengths: Sequence[int],
    batching: Batching,
    ranks: int = 1,
    costs: CostModel = _TOKENS,
) -> list[list[list[int]]]:
    rows = np.argsort(prefixes, kind="stable")
    numbers, prompts, responses = (np.asarray(each)[rows] for each in (prefixes, prompt_lengths, response_lengths))
    shares = (np.diff(numbers, prepend=numbers[:1] - 1) == 0) & batching.share_prefix
    plan = plan_trees(PrefixTree(rows, prompts + responses, prompts * shares), response_lengths, batching, ranks, costs)
    return [[sorted(tree.rows.tolist()) for tree in own] for own in plan]
