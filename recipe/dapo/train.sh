#!/usr/bin/env bash
# DAPO on maths, for one node of 8 GPUs. TRAIN_FILES and VAL_FILES are in verl's layout, such as DAPO-Math-17k and AIME.
# Further arguments are overrides.
set -euo pipefail

exec "${PYTHON:-python}" -m recipe.dapo.main \
    actor_rollout_ref.model.path="${MODEL_PATH:-Qwen/Qwen2.5-7B}" \
    data.train_files="${TRAIN_FILES:-data/dapo-math-17k.parquet}" data.val_files="${VAL_FILES:-data/aime-2024.parquet}" \
    data.train_batch_size=512 data.max_prompt_length=2048 data.max_response_length=20480 \
    data.filter_overlong_prompts=true \
    algorithm.filter_groups.enable=true algorithm.filter_groups.metric=acc \
    algorithm.filter_groups.max_num_gen_batches=30 \
    reward_model.overlong_buffer.enable=true reward_model.overlong_buffer.len=4096 \
    reward_model.overlong_buffer.penalty_factor=1.0 \
    actor_rollout_ref.actor.ppo_mini_batch_size=32 actor_rollout_ref.actor.clip_ratio_c=10 \
    actor_rollout_ref.actor.optim.lr=1e-6 actor_rollout_ref.actor.optim.lr_warmup_steps=10 \
    actor_rollout_ref.actor.optim.weight_decay=0.1 actor_rollout_ref.actor.ppo_max_token_len_per_gpu=22528 \
    actor_rollout_ref.rollout.name=vllm actor_rollout_ref.rollout.n=16 \
    actor_rollout_ref.rollout.gpu_memory_utilization=0.6 \
    trainer.n_gpus_per_node=8 trainer.total_epochs=10 trainer.save_freq=10 trainer.test_freq=10 \
    trainer.experiment_name=dapo "$@"
