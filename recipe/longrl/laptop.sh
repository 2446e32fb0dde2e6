#!/usr/bin/env bash
# LongRL on short generated documents, on a laptop's CPU, after teaching a 135M model the format.
# Further arguments are overrides.
set -euo pipefail

python=${PYTHON:-python} data=${DATA:-data/longrl-laptop}
if [[ ! -f $data/model/config.json ]]; then
    "$python" -m recipe.longrl.make_data "$data" --chunks 3 --words 4 --hops 1 --val 16
    "$python" "$(dirname "$0")/../../examples/fit_format.py" --steps 15 \
        "${MODEL_PATH:-HuggingFaceTB/SmolLM2-135M-Instruct}" "$data/train.jsonl" "$data/model"
fi
exec "$python" -m recipe.dapo.main reward_model.reward_manager=longrl \
    actor_rollout_ref.model.path="$data/model" data.train_files="$data/train.jsonl" data.val_files="$data/val.jsonl" \
    data.train_batch_size=4 data.max_prompt_length=384 data.max_response_length=32 \
    algorithm.filter_groups.enable=true algorithm.filter_groups.max_num_gen_batches=10 \
    actor_rollout_ref.actor.optim.lr=1e-5 actor_rollout_ref.rollout.n=8 \
    trainer.n_gpus_per_node=1 trainer.total_training_steps=10 trainer.test_freq=5 \
    trainer.experiment_name=longrl-laptop "$@"
