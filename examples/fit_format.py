"""Teaches a small model a response format from the `demonstration` column, so that RL has rewards to start from.

python examples/fit_format.py HuggingFaceTB/SmolLM2-135M-Instruct data/longrl/train.jsonl data/longrl/model

It shows how to call the SFT trainer from Python.
"""

import argparse
import tempfile
from pathlib import Path

from hpo.data.readers import read_records
from hpo.data.tables import write_table
from hpo.trainer.main_ppo import as_command
from hpo.trainer.sft_trainer import load_sft_config, run_sft


def fit(model_path, rows, out, steps=30, batch_size=4, lr=1e-4):
    with tempfile.TemporaryDirectory() as folder:
        write_table(data := Path(folder, "rows.jsonl"), rows)
        config = load_sft_config(
            [
                "data.response_key=demonstration",
                "data.max_length=32768",
                f"data.train_batch_size={min(batch_size, len(rows))}",
                "model.enable_gradient_checkpointing=false",
                f"optim.lr={lr}",
                "optim.lr_scheduler_type=cosine",
                "optim.min_lr_ratio=0.3",
                "checkpoint.save_contents=[]",
                f"trainer.total_training_steps={steps}",
                f"trainer.total_epochs={steps}",
                "trainer.n_gpus_per_node=1",
            ]
        )
        config.actor_rollout_ref.model.path, config.data.train_files = str(model_path), [str(data)]
        config.trainer.default_local_dir, config.trainer.export_dir = folder, str(out)
        run_sft(config)
    return out


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("model", "rows", "out"):
        parser.add_argument(name)
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args()
    with as_command():
        fit(options.model, [record.fields for record in read_records(options.rows)], options.out, options.steps)
