"""Samples a second with and without asynchronous training, when an environment's waits have a long tail.

The environment only waits and the model is cut to one layer, so this measures scheduling alone.

python benchmarks/asynchrony.py [--staleness 0 1 2 4] [key=value ...]
"""

import argparse
import asyncio
import contextlib
import io
import json
import random
import tempfile
from pathlib import Path

from hpo.agents import Environment, Step
from hpo.trainer import main_ppo

PROMPTS, SAMPLES, TURNS = 4, 2, 2


class Waiting(Environment):
    """A problem's wait a turn is log-normal, with a median of 0.5 s; one in twenty is over 3.6 s."""

    def reset(self, prompt, seed):
        self.wait, self.turns = 0.5 * random.Random(seed).lognormvariate(0, 1.2), 0

    async def step(self, action):
        await asyncio.sleep(self.wait)
        self.turns += 1
        return Step("Go on.", len(action) / 10, self.turns == TURNS)


def samples_a_second(staleness: int, steps: int, overrides: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        settings = {
            "data.train_files": f"generated:blank/wait/{PROMPTS * steps}",
            "data.train_batch_size": PROMPTS,
            "actor_rollout_ref.model.path": "HuggingFaceTB/SmolLM2-135M-Instruct",
            "actor_rollout_ref.model.override_config.num_hidden_layers": 1,
            "actor_rollout_ref.rollout.n": SAMPLES,
            "actor_rollout_ref.rollout.agent.path": f"'{__file__}'",
            "actor_rollout_ref.rollout.agent.max_turn_tokens": 4,
            "algorithm.adv_estimator": "grpo",
            "algorithm.rollout_correction.rollout_is": "token",
            "async_training.max_staleness": staleness,
            "async_training.partial_rollout": staleness > 0,
            "trainer.total_epochs": 1,
            "trainer.default_local_dir": folder,
            "trainer.export_final": False,
        }
        main_ppo.main([*(f"{key}={value}" for key, value in settings.items()), *overrides])
        rows = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    return PROMPTS * SAMPLES * len(rows) / sum(row["timing_s/step"] for row in rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--staleness", type=int, nargs="+", default=[0, 1, 2, 4])
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    options = parser.parse_intermixed_args()
    first = None
    for staleness in options.staleness:
        rate = samples_a_second(staleness, options.steps, options.overrides)
        first = first or rate
        print(f"max_staleness={staleness}: {rate:.2f} samples a second, {rate / first:.2f} x the first", flush=True)
