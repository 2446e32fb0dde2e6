#!/usr/bin/env bash
# MEDEA with the published settings, for one node of 8 GPUs.
# Further arguments are overrides.
set -euo pipefail

exec "${PYTHON:-python}" -m hpo.trainer.main_ppo reward_model.reward_manager=index_pr algorithm.adv_estimator=grpo \
    actor_rollout_ref.model.path="${MODEL_PATH:-Qwen/Qwen3-8B}" \
    data.train_files="${TRAIN_FILES:-data/medea/train.jsonl}" data.val_files="${VAL_FILES:-data/medea/val.jsonl}" \
    data.train_batch_size=64 data.max_prompt_length=2048 data.max_response_length=4096 \
    data.filter_overlong_prompts=true \
    actor_rollout_ref.actor.optim.lr=1e-6 actor_rollout_ref.actor.entropy_coeff=0.001 \
    actor_rollout_ref.actor.use_kl_loss=true actor_rollout_ref.actor.kl_loss_coef=0.001 \
    actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=1 actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu=16 \
    actor_rollout_ref.rollout.name=vllm actor_rollout_ref.rollout.n=8 \
    actor_rollout_ref.rollout.tensor_model_parallel_size=4 actor_rollout_ref.rollout.gpu_memory_utilization=0.7 \
    actor_rollout_ref.rollout.temperature=0.6 actor_rollout_ref.rollout.top_p=0.95 actor_rollout_ref.rollout.top_k=20 \
    trainer.n_gpus_per_node=8 trainer.total_epochs=30 trainer.save_freq=50 trainer.test_freq=10 \
    trainer.experiment_name=medea "$@"
