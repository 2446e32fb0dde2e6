"""The time of the actor's update on a prefix tree, beside that with share_prefix=false.

python benchmarks/prefix_tree.py [--only WORKLOAD] [key=value ...]
"""

import argparse
import time
from dataclasses import replace

import numpy as np
from workloads import MODEL

from hpo.check.steps import batch_of
from hpo.config import load_config
from hpo.models.loading import load_model_config
from hpo.plan.layout import resolve_layout
from hpo.plan.passes import resolve_passes
from hpo.single_controller import InlineWorkerGroup
from hpo.workers.actor import ActorWorker
from hpo.workers.role import Role


def system_prompt(text):
    """4 prompts x 3 samples of 32 + 32 tokens, after a system prompt of 400."""
    system = text(400)
    return [(np.append(system, text(32)), [text(32) for _ in range(3)]) for _ in range(4)]


def multi_turn(text):
    """2 prompts of 64 tokens x 2 episodes of 6 turns. Each context keeps the observations and drops the replies."""
    turns = []
    for prompt in (text(64), text(64)):
        for observations in (text(5 * 32), text(5 * 32)):
            turns += [(np.append(prompt, observations[: 32 * turn]), [text(32)]) for turn in range(6)]
    return turns


def nothing_shared(text):
    """8 rows of 64 + 64 tokens."""
    return [(text(64), [text(64)]) for _ in range(8)]


WORKLOADS = {"system-prompt": system_prompt, "multi-turn": multi_turn, "nothing-shared": nothing_shared}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--only", choices=WORKLOADS, action="append")
    parser.add_argument("--repeats", type=int, default=2, help="of each update, of which the fastest counts")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    options = parser.parse_intermixed_args(arguments)
    settings = [f"actor_rollout_ref.model.path={options.model}", "trainer.n_gpus_per_node=1"]
    settings += ["algorithm.adv_estimator=grpo", "actor_rollout_ref.actor.ppo_max_token_len_per_gpu=2048"]
    config = load_config([*settings, *options.overrides])
    layout, draw = resolve_layout(config), np.random.default_rng(0)
    actor, updates = Role(InlineWorkerGroup(ActorWorker, config, layout), 64), resolve_passes(config, layout).actor
    vocabulary = load_model_config(config.actor_rollout_ref.model).get_text_config().vocab_size
    actor.train(batch_of([(np.arange(8), [np.arange(8)])], [1.0]), updates, 1e-6)  # This makes Adam's state.

    for name in options.only or WORKLOADS:
        groups = WORKLOADS[name](lambda length: draw.integers(vocabulary, size=length))
        batch = batch_of(groups, draw.normal(size=sum(len(responses) for _, responses in groups)).tolist())
        seconds, work = {True: np.inf, False: np.inf}, {}
        for shares in (True, False) * options.repeats:  # They take turns, so that a busy host slows both.
            start, batching = time.perf_counter(), replace(updates.batching, share_prefix=shares)
            work[shares] = actor.train(batch, replace(updates, batching=batching), 1e-6)
            seconds[shares] = min(seconds[shares], time.perf_counter() - start)
        faster, fewer = seconds[False] / seconds[True], work[False].flops / work[True].flops
        print(
            f"{name}: {work[True].tokens:,} tokens in {seconds[True]:.2f} s, and separately {work[False].tokens:,} "
            f"tokens in {seconds[False]:.2f} s. Time fell {faster:.2f}x and FLOPs {fewer:.2f}x ({faster / fewer:.0%}).",
            flush=True,
        )


if __name__ == "__main__":
    main()
