#!/usr/bin/env bash
# MEDEA on invented videos with two comments each, on a laptop's CPU, after teaching a 135M model the format.
# Further arguments are overrides.
set -euo pipefail

python=${PYTHON:-python} data=${DATA:-data/medea-laptop}
if [[ ! -f $data/model/config.json ]]; then
    "$python" -m recipe.medea.make_data "$data" --comments 2 --val 16
    "$python" "$(dirname "$0")/../../examples/fit_format.py" --steps 20 \
        "${MODEL_PATH:-HuggingFaceTB/SmolLM2-135M-Instruct}" "$data/train.jsonl" "$data/model"
fi
exec "$python" -m hpo.trainer.main_ppo reward_model.reward_manager=index_pr algorithm.adv_estimator=grpo \
    +reward_model.reward_kwargs.embedding_model=sentence-transformers/all-MiniLM-L6-v2 \
    +reward_model.reward_kwargs.min_comments=2 \
    actor_rollout_ref.model.path="$data/model" data.train_files="$data/train.jsonl" data.val_files="$data/val.jsonl" \
    data.train_batch_size=2 data.max_prompt_length=256 data.max_response_length=64 \
    actor_rollout_ref.actor.optim.lr=1e-5 actor_rollout_ref.actor.use_kl_loss=true actor_rollout_ref.rollout.n=8 \
    trainer.n_gpus_per_node=1 trainer.total_training_steps=8 trainer.test_freq=4 \
    trainer.experiment_name=medea-laptop "$@"
