"""The controller's time and memory for one step at scale, with a scripted engine and no model.

It includes tokenising the prompts and the observations, and pickling what goes to and from 64 ranks.

python benchmarks/controller.py [--scale 0.1] [key=value ...]
"""

import argparse
import pickle
import random
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, nullcontext
from multiprocessing import get_context
from unittest.mock import Mock

import cloudpickle
import numpy as np
from transformers import AutoTokenizer
from workloads import MODEL, peak_bytes

from hpo import DataProto
from hpo.agents import Environment, Generation, Step, StopReason, register_agent
from hpo.agents.choosing import Agents
from hpo.attention.prefix_tree import PrefixTree
from hpo.collect.collector import Collector
from hpo.collect.rollout import Rollout
from hpo.config import load_config
from hpo.data.dataset import PromptDataset
from hpo.data.readers import Record
from hpo.data.rendering import PromptRenderer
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
TURN_TOKENS = 48  # Of each reply and each observation in an episode of several turns.
TEMPLATE_TOKENS = 32  # The chat template adds no more to a prompt.
WORDS = ("the", "of", "and", "to", "in", "is", "that", "for", "it", "as", "with", "was")  # Each is one token.
COSTS = CostModel(token=2.2e10, head=2.3e9, pair=1.8e6)  # These are about Qwen3-4B's FLOPs.


def response_length(seed: int, longest: int) -> int:
    """Response lengths are log-normal around a twelfth of the cap, which about one in a hundred reaches."""
    return min(int(longest / 12 * random.Random(seed).lognormvariate(0, 1.05)) + 1, longest)


def text_of(tokens: int, seed: int) -> str:
    return " ".join(random.Random(seed).choices(WORDS, k=tokens))


@register_agent("talkative")
class Talkative(Environment):
    def reset(self, prompt, seed):
        self.seed = seed

    def step(self, action):
        self.seed += 1
        return Step(text_of(TURN_TOKENS, self.seed), random.random(), False)


class Scripted(Engine):
    async def generate(self, request):
        seed, most = request.params.seed, request.params.max_tokens
        length = most if most <= TURN_TOKENS else response_length(seed, most)
        columns = (
            np.full(length, 1000 + seed % 1000),
            np.full(length, -1, np.float32),
            np.full(length, self.version, np.int32),
        )
        return Generation(token_ids=columns[0], log_probs=columns[1], versions=columns[2], stop_reason=StopReason.STOP)

    async def _nothing(self, *_):
        pass

    abort = pause = resume = sleep = wake = load_weights = _nothing


def workers(outputs: tuple[str, ...], own_seconds: list[float]) -> Mock:
    """This stand-in for 64 ranks answers with a number for each token. It notes the time that would be theirs."""

    def answer(parts):
        results = []
        for part in parts:
            cloudpickle.dumps(part)
            start, rows = time.perf_counter(), part.non_tensor_batch["response_ids"]
            columns = {name: object_column(np.full(len(row), -1, np.float32) for row in rows) for name in outputs}
            report = {"step": {}, "shares": {}, "tokens": 0, "extremes": []}
            result = DataProto(non_tensor_batch=columns, meta_info=report)
            pickled = cloudpickle.dumps(result)
            own_seconds.append(time.perf_counter() - start)
            results.append(pickle.loads(pickled))
        return results

    calls = dict.fromkeys(("update", "compute_log_prob", "compute_ref_log_prob", "compute_values"), answer)
    facts = {"traits": lambda: ModelTraits(True, COSTS), "peak_flop_rate": lambda: [1.0], "optimizer_steps": list}
    return Mock(world_size=64, **facts, **calls)


class Decoder:
    """The reward's stand-in for a tokenizer. Real decoding is the reward's cost, and runs beside generation."""

    def decode(self, ids, **_):
        return "a" * len(ids)


def own_peak() -> int:
    return peak_bytes(resource.getrusage(resource.RUSAGE_SELF))


def one_step(samples: int, prompt: int, response: int, overrides: list[str], turns: int = 1, model: str = MODEL) -> str:
    groups = max(samples // GROUP, 1)
    sizes = [f"data.train_batch_size={groups}", f"actor_rollout_ref.rollout.n={GROUP}", "trainer.device=cpu"]
    sizes += [f"data.max_prompt_length={prompt}", f"data.max_response_length={response}"]
    sizes.append(f"actor_rollout_ref.actor.ppo_max_token_len_per_gpu={2 * (prompt + response)}")
    if turns > 1:
        agent = ["agent.name=talkative", f"agent.max_turn_tokens={TURN_TOKENS}"]
        sizes += [f"actor_rollout_ref.rollout.{each}" for each in (*agent, f"multi_turn.max_assistant_turns={turns}")]
    config, tokenizer = (
        load_config([*sizes, "algorithm.adv_estimator=grpo", *overrides]),
        AutoTokenizer.from_pretrained(model),
    )
    rows = ({"prompt": text_of(prompt - TEMPLATE_TOKENS, row), "data_source": "none"} for row in range(groups))
    data = PromptDataset([Record("a row", fields) for fields in rows], tokenizer, config.data)
    renderer, before = PromptRenderer(tokenizer, config.data), own_peak()
    scorer = Scorer(NaiveRewardManager(Decoder(), compute_score=lambda **_: random.random()), config.reward_model, 0)
    wanted = {
        ("log_probs", "entropy"): True,
        ("ref_log_prob",): config.needs_reference,
        ("values",): config.needs_critic,
    }
    of_workers: list[float] = []
    roles = [Role(workers(outputs, of_workers), response) if is_on else None for outputs, is_on in wanted.items()]
    learner = Learner(config, resolve_passes(config, resolve_layout(config)), 1, *roles, Advantages(config))
    with closing(Rollout(config, Scripted(None), Agents(config, tokenizer), scorer, frozenset(), renderer)) as rollout:
        collector = Collector(config, data, PromptSampler(groups, groups, 1, False, 0), rollout)
        metrics = Trainer(config, rollout, collector, learner, None, Mock(), Mock(), lambda _: nullcontext()).fit()
    tokens = groups * (prompt + GROUP * metrics["response_length/mean"])
    seconds = metrics["timing_s/total"] - sum(of_workers)
    return (
        f"{groups * GROUP:,} samples of {metrics['episode/turns/mean']:.0f} turns, prompts of {prompt:,}, "
        f"responses of up to {metrics['response_length/max']:,.0f}: "
        f"{tokens / 1e6:.2f} M real tokens, {seconds:.2f} s, {(own_peak() - before) / 1e6:,.0f} MB"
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
    cases = [(1024, 512, 64_000, 1), (10_240, 512, 64_000, 1), (256, 65_536, 4096, 1), (1024, 512, 4096, 30)]
    # Each measurement gets a new process, so that its peak memory is its own.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh:
        for samples, *lengths, turns in cases:
            print(
                fresh.submit(one_step, int(samples * options.scale), *lengths, options.overrides, turns).result(),
                flush=True,
            )
    print(planning(int(8192 * options.scale), 256))
