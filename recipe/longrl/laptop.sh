#!/usr/bin/env bash
# LongRL on short generated documents, on a laptop's CPU: data, then SFT of a 135M model, then RL.
# SEED chooses the data and the samples. Further arguments are overrides for RL.
set -euo pipefail

python=${PYTHON:-python} seed=${SEED:-0}
data=${DATA:-data/longrl-laptop-$seed}
# Neither phase shuffles, so that each batch is one document's three questions.
if [[ ! -f $data/model/config.json ]]; then
    "$python" -m recipe.longrl.laptop_data "$data" --seed "$seed"
    "$python" -m hpo.trainer.sft_trainer model.path="${MODEL_PATH:-HuggingFaceTB/SmolLM2-135M-Instruct}" \
        data.train_files="$data/sft.jsonl" data.train_batch_size=9 data.shuffle=false \
        model.enable_gradient_checkpointing=false optim.lr=1e-4 optim.lr_scheduler_type=cosine optim.min_lr_ratio=0.2 \
        trainer.n_gpus_per_node=1 trainer.total_epochs=1 'checkpoint.save_contents=[]' \
        trainer.default_local_dir="$data/sft" trainer.export_dir="$data/model"
fi
exec "$python" -m recipe.dapo.main reward_model.reward_manager=longrl \
    actor_rollout_ref.model.path="$data/model" data.train_files="$data/train.jsonl" data.val_files="$data/val.jsonl" \
    data.train_batch_size=3 data.shuffle=false data.max_prompt_length=384 data.max_response_length=48 \
    actor_rollout_ref.model.enable_gradient_checkpointing=false actor_rollout_ref.actor.optim.lr=1e-5 \
    actor_rollout_ref.rollout.n=8 actor_rollout_ref.rollout.val_kwargs.n=2 \
    actor_rollout_ref.rollout.val_kwargs.do_sample=true actor_rollout_ref.rollout.val_kwargs.temperature=1 \
    trainer.n_gpus_per_node=1 trainer.total_training_steps=12 trainer.test_freq=4 trainer.seed="$seed" \
    trainer.experiment_name="longrl-laptop-$seed" "$@"
