#!/usr/bin/env bash
# MEDEA on its published input, a cover and seven frames, with Qwen3-VL on one node of 8 GPUs.
# Further arguments are overrides.
set -euo pipefail

export MODEL_PATH=${MODEL_PATH:-Qwen/Qwen3-VL-8B-Thinking}
export TRAIN_FILES=${TRAIN_FILES:-data/medea-vision/train.jsonl} VAL_FILES=${VAL_FILES:-data/medea-vision/val.jsonl}

# An image of up to 448 x 448 pixels takes up to 196 tokens. The budget lets several responses share the eight.
exec "$(dirname "$0")/train.sh" +data.mm_processor_kwargs.max_pixels=200704 data.max_prompt_length=4096 \
    actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=null actor_rollout_ref.actor.ppo_max_token_len_per_gpu=24576 \
    actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu=null trainer.experiment_name=medea-vision "$@"
