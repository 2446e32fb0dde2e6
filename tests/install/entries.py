"""Runs each entry point of an installed hpo for one step, on a tiny model. One process, so torch is imported once."""

import json
import runpy
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

import hpo
from tests.support import tiny, vision

assert Path(hpo.__file__).is_relative_to(sys.prefix), "this is the checkout, not an installed copy"
MODEL = tiny.save_model("llama", tiny.make_tokenizer(), Path("model").absolute())
SMALL = f"actor_rollout_ref.model.path={MODEL} data.max_prompt_length=512"


def run(module, arguments):
    sys.argv = [module, *arguments.split()]
    runpy.run_module(module, run_name="__main__")


def train(module, arguments, name):
    run(module, f"{arguments} trainer.total_training_steps=1 trainer.default_local_dir={name}")
    assert "actor/grad_norm" in json.loads(Path(name, "metrics.jsonl").read_text().splitlines()[-1])


train("hpo.trainer.main_ppo", f"--config-name quickstart {SMALL} trainer.save_freq=1", "quickstart")
train("recipe.dapo.main", f"--config-name quickstart {SMALL}", "dapo")
run("recipe.longrl.make_data", "documents --chunks 2 --words 2 --hops 1 --train 4 --val 1")
run("recipe.medea.make_data", "videos --comments 2 --train 4 --val 1")
train(
    "recipe.dapo.main_dapo",
    f"{SMALL} data.max_prompt_length=2048 data.max_response_length=8 reward_model.reward_manager=longrl "
    "data.train_files=documents/train.jsonl data.train_batch_size=2 actor_rollout_ref.rollout.n=2",
    "longrl",
)
run(
    "hpo.trainer.fsdp_sft_trainer",
    f"model.partial_pretrain={MODEL} data.train_files=videos/train.jsonl data.response_key=demonstration",
)
assert Path("checkpoints/hpo/sft/final/config.json").is_file()
run(
    "hpo.trainer.main_generation_server",
    f"--config-name quickstart {SMALL} data.train_max_samples=2 data.output_path=samples.parquet",
)
assert Path("samples.parquet").is_file()
run("hpo", "eval quickstart -n 2 data.val_max_samples=2")
assert "ci_low" in Path("quickstart/eval/global_step_1/metrics.jsonl").read_text()
VISION = vision.save_vision_model("idefics3", Path("vision").absolute())
train("hpo", f"train --config-name quickstart_vision actor_rollout_ref.model.path={VISION} data.val_files=[]", "dots")
settings = [*SMALL.split(), "data.train_batch_size=1", "trainer.total_training_steps=1", "data.val_files=[]"]
in_memory = hpo.train(settings, train_rows=[{"prompt": "Hi"}], reward=lambda **_: 0.5, config_name="quickstart")
assert in_memory["critic/score/mean"] == 0.5
train(
    "recipe.openrlhf.main",
    f"--pretrain {MODEL} --prompt_data generated:addition/train --input_key prompt --apply_chat_template --max_len 256 "
    "--max_new_tokens 8 --rollout_batch_size 2 --n_samples_per_prompt 2 --train_batch_size 4 --init_kl_coef 0 "
    "--advantage_estimator reinforce_baseline --actor_num_gpus_per_node 1 --save_path exported "
    "actor_rollout_ref.rollout.name=torch actor_rollout_ref.rollout.enable_resource_pool=false",
    "openrlhf",
)
GAME = f"--config-name laptop_frozen_lake model_path={MODEL} actor_rollout_ref.rollout.max_model_len=4096"
train("recipe.ragen.main", GAME, "ragen")
run("recipe.ragen.evaluate", f"{GAME} trainer.default_local_dir=evaluated")
assert Path("evaluated/metrics.jsonl").read_text()

for command in ("report quickstart dapo", "export quickstart policy", "check --only versions"):
    subprocess.run([Path(sys.executable).with_name("hpo"), *command.split()], check=True)
assert Path("policy/config.json").is_file() and Path("quickstart/report.html").is_file()
package = distribution("hpo")
assert all(entry.load() for entry in package.entry_points)
assert package.metadata["License-Expression"] == "Apache-2.0"
print(f"hpo {package.version} installs, and its entry points run.")
