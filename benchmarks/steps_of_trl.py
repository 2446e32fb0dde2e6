"""Time the steps of TRL's GRPOTrainer on one workload. Settings are GRPOConfig's, with values in YAML.

python benchmarks/steps_of_trl.py balanced per_device_train_batch_size=4
"""

import random
import tempfile
import time
from statistics import fmean

import yaml
from datasets import Dataset
from transformers import AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from workloads import SAMPLES, TARGET_REWARD, WORKLOADS, read_options, report

from hpo.data.generated import generated_rows
from hpo.rewards.scorers.numbers import last_number_score


class Steps(TrainerCallback):
    def __init__(self, learns):
        self.learns, self.rows = learns, []

    def on_step_begin(self, args, state, control, **_):
        self.began = time.perf_counter()

    def reward(self, completions, completion_ids, label, **_):
        """Rewards come right after generation."""
        self.row = {"generation": time.perf_counter() - self.began, "response": fmean(map(len, completion_ids))}
        scores = [random.random() for _ in label]
        if self.learns:
            pairs = zip(completions, label, strict=True)
            scores = [last_number_score(reply[0]["content"], answer) for reply, answer in pairs]
        self.row["reward"] = fmean(scores)
        return scores

    def on_step_end(self, args, state, control, **_):
        self.rows.append(self.row | {"seconds": time.perf_counter() - self.began})
        control.should_training_stop |= self.learns and self.row["reward"] >= TARGET_REWARD


def main() -> None:
    options = read_options(__doc__)
    if work := WORKLOADS.get(options.workload):
        rows, samples = [{"prompt": text, "label": ""} for text in work.texts()], work.prompts * work.samples
        # Each way to generate ignores one of these.
        never_ends = {
            "eos_token_id": -1,
            "suppress_tokens": [AutoTokenizer.from_pretrained(options.model).eos_token_id],
        }
        settings = {"max_completion_length": work.response, "generation_kwargs": never_ends}
    else:
        sums = generated_rows("addition/train")
        rows, samples = [{"prompt": row["prompt"], "label": row["reward_model"]["ground_truth"]} for row in sums], 32
        settings = {"max_completion_length": 12, "learning_rate": 1e-5, "lr_scheduler_type": "constant"}
        settings["weight_decay"] = 0.01
    settings |= {
        "num_generations": work.samples if work else SAMPLES,
        "max_steps": options.steps,
        "seed": options.seed,
        "use_cpu": True,
    }
    settings |= {"bf16": False, "model_init_kwargs": {"dtype": "float32"}, "per_device_train_batch_size": 8}
    settings |= {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    settings |= {name: yaml.safe_load(value) for name, value in (each.split("=", 1) for each in options.settings)}
    settings["gradient_accumulation_steps"] = samples // settings["per_device_train_batch_size"]
    steps = Steps(learns=work is None)
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(folder, **settings)
        GRPOTrainer(options.model, steps.reward, config, Dataset.from_list(rows), callbacks=[steps]).train()
    report(steps.rows)


if __name__ == "__main__":
    main()
