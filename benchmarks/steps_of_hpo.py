"""Time hpo's steps on one workload. Settings are overrides.

python benchmarks/steps_of_hpo.py long-prompt actor_rollout_ref.model.share_prefix=false
"""

import json
import random
import tempfile
from pathlib import Path

from workloads import WORKLOADS, read_options, report

NAMES = {
    "seconds": "timing_s/step",
    "generation": "timing_s/gen",
    "reward": "critic/score/mean",
    "response": "response_length/mean",
    "tokens_computed": "perf/tokens_computed",
}


def compute_score(**_):
    return random.random()


def main() -> None:
    from hpo.trainer import main_ppo  # Imported late, because the reward processes import this file too.

    options = read_options(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "actor_rollout_ref.model.path": options.model,
            "data.val_files": "[]",
            "trainer.device": "cpu",
            "trainer.seed": options.seed,
            "trainer.total_training_steps": options.steps,
            "trainer.total_epochs": options.steps,
            "trainer.default_local_dir": folder,
            "trainer.export_final": False,
        }
        if work := WORKLOADS.get(options.workload):
            (data := Path(folder, "prompts.json")).write_text(json.dumps([{"prompt": text} for text in work.texts()]))
            settings |= {
                "data.train_files": data,
                "data.train_batch_size": work.prompts,
                "data.apply_chat_template": False,
                "data.max_prompt_length": work.system + work.prompt,
                "data.max_response_length": work.response,
                "actor_rollout_ref.rollout.n": work.samples,
                "actor_rollout_ref.rollout.ignore_eos": True,
                "algorithm.adv_estimator": "grpo",
                "custom_reward_function.path": f"'{__file__}'",
            }
        preset = [] if work else ["--config-name", "quickstart"]
        main_ppo.main([*preset, *(f"{key}={value}" for key, value in settings.items()), *options.settings])
        rows = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    report([{ours: row[theirs] for ours, theirs in NAMES.items()} for row in rows])


if __name__ == "__main__":
    main()
