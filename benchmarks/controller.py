"""The controller's time and memory for one step at scale, with a scripted engine and no model.

python benchmarks/controller.py [--scale 0.1] [key=value ...]
"""

import argparse
import random
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, nullcontext
from multiprocessing import get_context
from unittest.mock import Mock

import numpy as np
from workloads import peak_bytes

from hpo import DataProto
from hpo.agents import Generation, Prompt, StopReason
from hpo.agents.choosing import Agents
from hpo.attention.prefix_tree import PrefixTree
from hpo.collect.collector import Collector
from hpo.collect.rollout import Rollout
from hpo.config import load_config
from hpo.data.sampler import PromptSampler
from hpo.engines import Engine
from hpo.parallel.flops import CostModel
from hpo.parallel.micro_batches import plan_trees
from hpo.plan.layout import resolve_layout
from hpo.plan.passes import Batching, resolve_passes
from hpo.protocol import object_column
from hpo.rewards.managers.built_in import NaiveRewardManager
from hpo.rewards.scoring import Scorer
from hpo.trainer.learn.advantages import Advantages
from hpo.trainer.learn.learner import Learner
from hpo.trainer.loop import Trainer
from hpo.workers.model_worker import ModelTraits
from hpo.workers.role import Role

GROUP = 8
COSTS = CostModel(token=2.2e10, head=2.3e9, pair=1.8e6)  # These are about Qwen3-4B's FLOPs.


def response_length(seed: int, longest: int) -> int:
    """Response lengths are log-normal around a twelfth of the cap, which about one in a hundred reaches."""
    return min(int(longest / 12 * random.Random(seed).lognormvariate(0, 1.05)) + 1, longest)


class Scripted(Engine):
    async def generate(self, request):
        length = response_length(request.params.seed, request.params.max_tokens)
        columns = np.full(length, 5), np.full(length, -1, np.float32), np.full(length, self.version, np.int32)
        return Generation(token_ids=columns[0], log_probs=columns[1], versions=columns[2], stop_reason=StopReason.STOP)

    async def _nothing(self, *_):
        pass

    abort = pause = resume = sleep = wake = load_weights = _nothing


def workers(*outputs: str) -> Mock:
    """This stand-in for 64 ranks answers at once, with a number for each token."""

    def answer(parts):
        results = []
        for part in parts:
            values = object_column(np.full(len(row), -1, np.float32) for row in part.non_tensor_batch["response_ids"])
            report = {"step": {}, "shares": {}, "tokens": 0}
            results.append(DataProto(non_tensor_batch=dict.fromkeys(outputs, values), meta_info=report))
        return results

    calls = dict.fromkeys(("update", "compute_log_prob", "compute_ref_log_prob", "compute_values"), answer)
    facts = {"traits": lambda: ModelTraits(True, COSTS), "peak_flop_rate": lambda: [1.0], "optimizer_steps": list}
    return Mock(world_size=64, **facts, **calls)


class Tokenizer:
    def decode(self, ids, **_):
        return "a" * len(ids)


def own_peak() -> int:
    return peak_bytes(resource.getrusage(resource.RUSAGE_SELF))


def one_step(samples: int, prompt: int, response: int, overrides: list[str]) -> str:
    groups = max(samples // GROUP, 1)
    sizes = [f"data.train_batch_size={groups}", f"actor_rollout_ref.rollout.n={GROUP}", "trainer.device=cpu"]
    sizes += [f"data.max_prompt_length={prompt}", f"data.max_response_length={response}"]
    sizes.append(f"actor_rollout_ref.actor.ppo_max_token_len_per_gpu={2 * (prompt + response)}")
    config, before = load_config([*sizes, "algorithm.adv_estimator=grpo", *overrides]), own_peak()
    data = [Prompt(np.full(prompt, row), {"data_source": "none"}, f"row {row}") for row in range(groups)]
    scorer = Scorer(NaiveRewardManager(Tokenizer(), compute_score=lambda **_: random.random()), config.reward_model, 0)
    wanted = {
        ("log_probs", "entropy"): True,
        ("ref_log_prob",): config.needs_reference,
        ("values",): config.needs_critic,
    }
    roles = [Role(workers(*outputs), response) if is_needed else None for outputs, is_needed in wanted.items()]
    learner = Learner(config, resolve_passes(config, resolve_layout(config)), 1, *roles, Advantages(config))
    with closing(Rollout(config, Scripted(None), Agents(config, None), scorer, frozenset())) as rollout:
        collector = Collector(config, data, PromptSampler(groups, groups, 1, False, 0), rollout)
        metrics = Trainer(config, rollout, collector, learner, None, Mock(), Mock(), lambda _: nullcontext()).fit()
    tokens = groups * (prompt + GROUP * metrics["response_length/mean"])
    return (
        f"{groups * GROUP:,} samples, prompts of {prompt:,}, responses of up to {metrics['response_length/max']:,.0f}: "
        f"{tokens / 1e6:.2f} M real tokens, {metrics['timing_s/total']:.2f} s, {(own_peak() - before) / 1e6:,.0f} MB"
    )


def planning(samples: int, ranks: int) -> str:
    """Build and cut the tree of rows of about 8,192 tokens: 4,096 of a system prompt, and 2,048 of a group's own."""
    draw = np.random.default_rng(0)
    system, prompts, responses = draw.integers(150_000, size=4096), [], []
    for _ in range(samples // GROUP):
        prompts += [np.append(system, draw.integers(150_000, size=2048))] * GROUP
        responses += [draw.integers(150_000, size=length) for length in draw.integers(1, 4096, size=GROUP)]
    start = time.perf_counter()
    plan_trees(PrefixTree.of(prompts, responses), [*map(len, responses)], Batching(True, 32_768), ranks, COSTS)
    return f"Planning {samples:,} samples on {ranks} ranks: {time.perf_counter() - start:.2f} s"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--scale", type=float, default=1, help="of the numbers of samples")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    options = parser.parse_intermixed_args()
    cases = [(1024, 512, 64_000), (10_240, 512, 64_000), (256, 65_536, 4096), (2560, 65_536, 4096)]
    # Each measurement gets a new process, so that its peak memory is its own.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh:
        for samples, *lengths in cases:
            print(
                fresh.submit(one_step, int(samples * options.scale), *lengths, options.overrides).result(), flush=True
            )
    print(planning(int(8192 * options.scale), 256))
