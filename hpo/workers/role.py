"""The controller's side of a worker group: it plans the mini-batches and micro-batches that each rank runs."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain, pairwise
from statistics import fmean
from typing import Any

import numpy as np

from hpo.attention.prefix_tree import PrefixTree
from hpo.batch.batch import Batch
from hpo.parallel.micro_batches import plan_trees, tree_flops
from hpo.plan.passes import Batching, Updates
from hpo.protocol import DataProto
from hpo.single_controller import WorkerGroup
from hpo.workers.model_worker import ModelTraits


@dataclass
class Trained:
    """What a step's updates did."""

    metrics: dict[str, float] = field(default_factory=dict)
    outputs: Batch = field(default_factory=Batch)  # The first update's log-probs, before any weight moved.
    tokens: int = 0
    flops: float = 0.0
    tokens_saved: int = 0  # How many more it would have computed if rows shared none.


@dataclass(frozen=True)
class _Result:
    columns: Batch  # In the order of the rows that were given.
    reports: list[dict[str, Any]]  # Each rank's `meta_info`.
    flops: float
    tokens_saved: int


class Role:
    def __init__(self, workers: WorkerGroup, response_length: int) -> None:
        self.workers = workers
        self.before_pass: Callable[[], None] = lambda: None  # Frees the devices, if an engine shares them.
        self._response_length = response_length
        self._traits: ModelTraits = workers.traits()

    def infer(self, method: str, batch: DataProto, batching: Batching, columns: Sequence[str] = ()) -> Batch:
        """Return the columns that a worker method computes without gradients. It also gets `columns`."""
        result = self._call(method, self._inputs(method, Batch.of(batch), columns), batching)
        self.workers.end_phase()
        return result.columns

    def train(self, batch: DataProto, updates: Updates, lr: float, runs: np.ndarray | None = None) -> Trained:
        """Take an optimiser step on each mini-batch of each epoch. Rows that `runs` omits still count in the totals."""
        runs = np.ones(len(batch), dtype=bool) if runs is None else runs
        batch = Batch.of(batch)
        mini_batch_of, loss_columns = mini_batch_numbers(batch, updates), self._traits.loss_columns
        if updates.epochs == 1 and not mini_batch_of.any() and not batch.has(Batch.old_log_probs):
            # In a lone update the weights have not moved yet, so its own forward pass gives the old log-probs.
            loss_columns = tuple(name for name in loss_columns if name != Batch.old_log_probs)
        trained, history, extremes = Trained(), defaultdict[str, list[float]](list), defaultdict[str, list[float]](list)
        for epoch in range(updates.epochs):
            for number in range(mini_batch_of.max() + 1):
                members = mini_batch_of == number
                data = self._inputs("update", batch[members & runs], loss_columns)
                running_tokens = sum(int(mask.sum()) for mask in data.response_mask)
                data.meta_info |= {"totals": self._totals(batch[members]), "running_tokens": running_tokens, "lr": lr}
                result = self._call("update", data, updates.batching)
                for name, value in _metrics(result.reports, updates.batching.split.size).items():
                    history[name].append(value)
                for name, value in chain(*(report["extremes"] for report in result.reports)):
                    extremes[name].append(value)
                trained.tokens += sum(report["tokens"] for report in result.reports)
                trained.flops += result.flops
                trained.tokens_saved += result.tokens_saved
                if epoch == number == 0:
                    trained.outputs = result.columns
        self.workers.end_phase()
        for name, values in history.items():
            trained.metrics[name] = sum(values) if name.endswith("/skipped_updates") else fmean(values)
        for name, values in extremes.items():
            trained.metrics |= {f"{name}_min": min(values), f"{name}_max": max(values)}
        return trained

    def _inputs(self, method: str, batch: Batch, loss_columns: Sequence[str] = ()) -> Batch:
        """Return the columns that the workers have declared. It raises if the batch lacks one."""
        optional = filter(batch.has, (Batch.temperatures, Batch.images))
        experts = [Batch.experts] * (batch.has(Batch.experts) and method in self._traits.replaying_methods)
        return batch.take([*self._traits.pass_columns, *optional, *experts, *loss_columns])

    def _totals(self, mini_batch: Batch) -> dict[str, Any]:
        tokens = dict(zip(mini_batch.episode, mini_batch.episode_tokens.tolist(), strict=True)).values()
        return {"tokens": sum(tokens), "sequences": sum(map(bool, tokens)), "response_length": self._response_length}

    def _call(self, method: str, data: Batch, batching: Batching) -> _Result:
        self.before_pass()
        if not self._traits.packs_rows:  # The plan has said so too, unless it could not read the model's config.
            batching = batching.unpacked(pads_up_to=self._traits.pads_up_to)
        sharers, costs = batching.split.size, self._traits.costs
        predicted = [int(np.count_nonzero(mask)) for mask in data.response_mask]
        plan = plan_trees(_tree(data, batching), predicted, batching, self.workers.world_size // sharers, costs)

        parts, order = [], []
        for trees in plan:
            rows = [row for tree in trees for row in sorted(tree.rows.tolist())]
            part, ends = data[rows], accumulate((len(tree.rows) for tree in trees), initial=0)
            part.meta_info |= {"micro_batches": [[*range(*span)] for span in pairwise(ends)], "split": batching.split}
            part.meta_info |= {"trees": [tree.renumbered() for tree in trees], "size_key": batching.key}
            part.meta_info["share_prefix"] = batching.share_prefix
            parts += [part] * sharers
            order += rows
        results = getattr(self.workers, method)(parts)
        joined = Batch.of(DataProto.concat([result.select(meta_info_keys=()) for result in results if len(result)]))
        return _Result(
            joined[np.argsort(order)] if len(joined) else joined,
            [result.meta_info for result in results],
            sum(tree_flops(tree, predicted, costs) for tree in chain(*plan)),
            sum(int(tree.shared.sum()) for tree in chain(*plan)),
        )


def _tree(data: Batch, batching: Batching) -> PrefixTree:
    prompts, responses = list(data.prompt_ids), list(data.response_ids)
    if batching.share_prefix:
        return PrefixTree.of(prompts, responses)
    return PrefixTree.unshared(
        [len(prompt) + len(response) for prompt, response in zip(prompts, responses, strict=True)]
    )


def mini_batch_numbers(batch: Batch, updates: Updates) -> np.ndarray:
    """Return the number of the mini-batch that each row belongs to."""
    if updates.mini_batch_samples:
        return batch.episode // updates.mini_batch_samples
    groups = {uid: number for number, uid in enumerate(dict.fromkeys(batch.uid))}
    return np.array([groups[uid] // updates.mini_batch_prompts for uid in batch.uid])


def _metrics(reports: list[dict[str, Any]], sharers: int) -> dict[str, float]:
    metrics = defaultdict[str, float](float, reports[0]["step"])
    for report in reports[::sharers]:
        for name, share in report["shares"].items():
            metrics[name] += share
    return metrics
