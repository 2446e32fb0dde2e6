#!/usr/bin/env bash
# GRPO on Geometry3K with Qwen2.5-VL, for one node of 8 GPUs. Run prepare.py first. Any arguments are further overrides.
# The scorer needs the `math` extra.
set -euo pipefail

data=${DATA:-data/geometry3k}

exec "${PYTHON:-python}" -m hpo.trainer.main_ppo \
    algorithm.adv_estimator=grpo \
    data.train_files="'$data/train.parquet'" \
    data.val_files="'$data/test.parquet'" \
    data.train_batch_size=512 \
    data.max_prompt_length=1024 \
    data.max_response_length=2048 \
    data.filter_overlong_prompts=true \
    actor_rollout_ref.model.path=Qwen/Qwen2.5-VL-7B-Instruct \
    actor_rollout_ref.actor.ppo_mini_batch_size=128 \
    actor_rollout_ref.actor.use_kl_loss=true \
    actor_rollout_ref.actor.kl_loss_coef=0.01 \
    actor_rollout_ref.rollout.n=5 \
    trainer.n_gpus_per_node=8 \
    trainer.experiment_name=geometry3k \
    trainer.total_epochs=15 \
    trainer.test_freq=5 \
    trainer.save_freq=20 \
    "$@"
