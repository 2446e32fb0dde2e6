#!/usr/bin/env bash
# LongRL with the published settings, for one node of 8 GPUs. Set LONGRL_JUDGE_URL for a judge.
# Further arguments are overrides.
set -euo pipefail

exec "${PYTHON:-python}" -m recipe.dapo.main reward_model.reward_manager=longrl \
    actor_rollout_ref.model.path="${MODEL_PATH:-Qwen/Qwen3-4B-Instruct-2507}" \
    data.train_files="${TRAIN_FILES:-data/longrl/train.jsonl}" data.val_files="${VAL_FILES:-data/longrl/val.jsonl}" \
    data.train_batch_size=32 data.max_prompt_length=65536 data.max_response_length=4096 data.truncation=left \
    algorithm.filter_groups.enable=true algorithm.filter_groups.metric=seq_final_reward \
    algorithm.filter_groups.max_num_gen_batches=10 \
    actor_rollout_ref.actor.ppo_mini_batch_size=8 actor_rollout_ref.actor.clip_ratio_c=10 \
    actor_rollout_ref.actor.optim.lr=1e-6 actor_rollout_ref.actor.optim.lr_warmup_steps=5 \
    actor_rollout_ref.actor.optim.weight_decay=0.1 \
    actor_rollout_ref.actor.ulysses_sequence_parallel_size=4 actor_rollout_ref.actor.ppo_max_token_len_per_gpu=24576 \
    actor_rollout_ref.rollout.log_prob_max_token_len_per_gpu=69632 \
    actor_rollout_ref.rollout.name=sglang actor_rollout_ref.rollout.n=8 \
    actor_rollout_ref.rollout.tensor_model_parallel_size=4 actor_rollout_ref.rollout.gpu_memory_utilization=0.6 \
    actor_rollout_ref.rollout.max_num_batched_tokens=69632 \
    trainer.n_gpus_per_node=8 trainer.total_epochs=5 trainer.save_freq=10 trainer.test_freq=10 \
    trainer.experiment_name=longrl "$@"
