#!/usr/bin/env bash
# GRPO on GSM8K, sized for a laptop. Run prepare.py first. Any arguments are further overrides.
# A model this small seldom writes "#### number", which is all that the default scorer pays for, so this uses
# ../reward_function.py. With a larger model, pass custom_reward_function.path=null for verl's strict rule.
set -euo pipefail

data=${DATA:-data/gsm8k}

exec "${PYTHON:-python}" -m hpo.trainer.main_ppo \
    algorithm.adv_estimator=grpo \
    data.train_files="'$data/train.parquet'" \
    data.val_files="'$data/test.parquet'" \
    data.val_max_samples=32 \
    data.train_batch_size=4 \
    data.max_prompt_length=192 \
    data.max_response_length=128 \
    data.filter_overlong_prompts=true \
    actor_rollout_ref.model.path=HuggingFaceTB/SmolLM2-135M-Instruct \
    actor_rollout_ref.actor.optim.lr=1e-5 \
    actor_rollout_ref.rollout.n=4 \
    custom_reward_function.path="'$(dirname "$0")/../reward_function.py'" \
    trainer.n_gpus_per_node=1 \
    trainer.experiment_name=gsm8k \
    trainer.total_training_steps=20 \
    trainer.test_freq=10 \
    trainer.save_freq=5 \
    trainer.max_actor_ckpt_to_keep=1 \
    "$@"
