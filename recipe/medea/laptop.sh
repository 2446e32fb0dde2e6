#!/usr/bin/env bash
# MEDEA on invented videos with two comments each, on a laptop's CPU: data, then SFT of a 135M model, then RL.
# SEED chooses the data and the samples. Further arguments are overrides for RL.
set -euo pipefail

python=${PYTHON:-python} seed=${SEED:-0}
data=${DATA:-data/medea-laptop-$seed}
# Neither phase shuffles, so that each batch has as many good videos as bad ones.
if [[ ! -f $data/model/config.json ]]; then
    "$python" -m recipe.medea.laptop_data "$data" --seed "$seed"
    "$python" -m hpo.trainer.sft_trainer model.path="${MODEL_PATH:-HuggingFaceTB/SmolLM2-135M-Instruct}" \
        data.train_files="$data/sft.jsonl" data.train_batch_size=8 data.shuffle=false \
        model.enable_gradient_checkpointing=false optim.lr=1e-4 optim.lr_scheduler_type=cosine optim.min_lr_ratio=0.2 \
        trainer.n_gpus_per_node=1 trainer.total_epochs=1 'checkpoint.save_contents=[]' \
        trainer.default_local_dir="$data/sft" trainer.export_dir="$data/model"
fi
exec "$python" -m hpo.trainer.main_ppo reward_model.reward_manager=index_pr algorithm.adv_estimator=grpo \
    +reward_model.reward_kwargs.embedding_model=sentence-transformers/all-MiniLM-L6-v2 \
    +reward_model.reward_kwargs.min_comments=2 \
    actor_rollout_ref.model.path="$data/model" data.train_files="$data/train.jsonl" data.val_files="$data/val.jsonl" \
    data.train_batch_size=4 data.shuffle=false data.max_prompt_length=256 data.max_response_length=64 \
    actor_rollout_ref.model.enable_gradient_checkpointing=false actor_rollout_ref.actor.optim.lr=1e-5 \
    actor_rollout_ref.rollout.n=6 actor_rollout_ref.rollout.val_kwargs.n=2 \
    actor_rollout_ref.rollout.val_kwargs.do_sample=true actor_rollout_ref.rollout.val_kwargs.temperature=1 \
    trainer.n_gpus_per_node=1 trainer.total_training_steps=15 trainer.test_freq=5 trainer.seed="$seed" \
    trainer.experiment_name="medea-laptop-$seed" "$@"
