"""Time, tokens and peak memory of training steps on random prompts of a fixed length, with random rewards.

python benchmarks/step.py --prompt 512 --response 32 [key=value ...]
"""

import argparse
import json
import random
import resource
import sys
import tempfile
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHOWN = ("timing_s/step", "timing_s/gen", "timing_s/update_actor", "perf/tokens_computed", "rollout/logprob_diff_max")


def compute_score(**_: Any) -> float:
    return random.random()


def main() -> None:
    from hpo.trainer import main_ppo  # Here, because the reward processes import this file too.

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"prompts": 2, "samples": 8, "prompt": 512, "response": 32, "steps": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    options = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as folder:
        data, digits = Path(folder, "prompts.json"), random.Random(0)
        texts = (" ".join(digits.choices("0123456789", k=options.prompt)) for _ in range(options.prompts))
        data.write_text(json.dumps([{"prompt": text} for text in texts]))
        settings = {
            "data.train_files": data,
            "data.train_batch_size": options.prompts,
            "data.max_prompt_length": options.prompt,
            "data.max_response_length": options.response,
            "data.truncation": "left",
            "actor_rollout_ref.model.path": MODEL,
            "actor_rollout_ref.rollout.n": options.samples,
            "actor_rollout_ref.rollout.ignore_eos": True,
            "algorithm.adv_estimator": "grpo",
            "custom_reward_function.path": f"'{__file__}'",
            "trainer.total_epochs": options.steps,
            "trainer.default_local_dir": folder,
            "trainer.export_final": False,
        }
        main_ppo.main([*(f"{key}={value}" for key, value in settings.items()), *options.overrides])
        last = json.loads(Path(folder, "metrics.jsonl").read_text().splitlines()[-1])
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print("\nThe last step:", *(f"{name} {last[name]:.5g}" for name in SHOWN), sep="\n  ")
    print(f"Peak resident memory: {peak_bytes / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
