"""hpo's SFT beside TRL's SFTTrainer on CPU, on chats that share a system prompt. It takes about 5 minutes.

pip install '.[benchmarks]'
python benchmarks/sft.py [--system 256] [--rows 8]

Both train on the replies alone, in fp32 and without gradient checkpointing. A figure is the fastest of a run's steps.
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path

from workloads import MODEL

from hpo.data.tables import write_table
from hpo.trainer.sft_trainer import load_sft_config, run_sft

_WORDS = ("the", "red", "box", "was", "near", "old", "and", "some", "day", "long", "water", "house")  # A token each.


def make_chats(count, system, words):
    draw = random.Random(0)

    def message(role, length):
        return {"role": role, "content": " ".join(draw.choices(_WORDS, k=length))}

    shared = message("system", system)
    return [
        {"prompt": [shared, message("user", words)], "completion": [message("assistant", words)]} for _ in range(count)
    ]


def steps_of_hpo(model, chats, rows, folder):
    """Return each step's seconds and loss."""
    write_table(data := Path(folder, "chats.jsonl"), chats)
    settings = f"""data.train_batch_size={rows} data.shuffle=false data.max_length=8192 optim.lr=1e-5
        model.enable_gradient_checkpointing=false checkpoint.save_contents=[] trainer.total_epochs=1
        trainer.export_final=false trainer.device=cpu trainer.logger=[] trainer.default_local_dir={folder}"""
    run_sft(load_sft_config([*settings.split(), f"model.path={model}", f"data.train_files={data}"]))
    logged = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [(row["timing_s/step"], row["train/loss"]) for row in logged]


def steps_of_trl(model, chats, rows, folder, micro_batch):
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import SFTConfig, SFTTrainer

    class Clock(TrainerCallback):
        def on_step_begin(self, *_, **__):
            self.began = time.perf_counter()

        def on_step_end(self, *_, **__):
            seconds.append(time.perf_counter() - self.began)

    settings = {"per_device_train_batch_size": micro_batch, "gradient_accumulation_steps": rows // micro_batch}
    settings |= {"gradient_checkpointing": False, "bf16": False, "model_init_kwargs": {"dtype": "float32"}}
    settings |= {"num_train_epochs": 1, "learning_rate": 1e-5, "max_length": None, "use_cpu": True, "logging_steps": 1}
    settings |= {"train_sampling_strategy": "sequential", "save_strategy": "no", "report_to": "none"}
    seconds, config = [], SFTConfig(folder, disable_tqdm=True, **settings)
    trainer = SFTTrainer(model, config, train_dataset=Dataset.from_list(chats), callbacks=[Clock()])
    trainer.train()
    return list(zip(seconds, (row["loss"] for row in trainer.state.log_history if "loss" in row), strict=True))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--system", type=int, default=256, help="words of the system prompt")
    parser.add_argument("--words", type=int, default=32, help="words of each question, and of each reply")
    parser.add_argument("--rows", type=int, default=8, help="chats a step")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--micro-batches", type=int, nargs="+", default=[2, 8], help="TRL's sizes to try")
    options = parser.parse_args(argv)
    job = (options.model, make_chats(options.rows * options.steps, options.system, options.words), options.rows)
    runs = {}
    with tempfile.TemporaryDirectory() as folder:
        for size in options.micro_batches:  # TRL goes first, since hpo changes how the process allocates memory.
            runs[f"TRL, {size} rows at a time"] = steps_of_trl(*job, folder, size)
        runs["hpo"] = steps_of_hpo(*job, folder)
    fastest = {name: min(seconds for seconds, _ in steps) for name, steps in runs.items()}
    for name, seconds in fastest.items():
        print(
            f"{name}: {seconds:.1f} s a step, {seconds / fastest['hpo']:.2f} x hpo's. First loss {runs[name][0][1]:.3f}"
        )


if __name__ == "__main__":
    main()
