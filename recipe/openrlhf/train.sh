#!/usr/bin/env bash
# An asynchronous maths agent with the REINFORCE++ baseline, on 4 training and 4 generating GPUs.
# Further arguments are flags or overrides. On a cluster, put `ray job submit --` before this script.
set -euo pipefail

SAVE_PATH=${SAVE_PATH:-exp/openrlhf}
exec "${PYTHON:-python}" -m recipe.openrlhf.main \
    --pretrain "${MODEL_PATH:-Qwen/Qwen3-4B-Thinking-2507}" --agent_func_path recipe.openrlhf.math_agent \
    --prompt_data "${DATASET_PATH:-zhuzilin/dapo-math-17k}" --input_key prompt --label_key label --apply_chat_template \
    --max_len 74240 --max_new_tokens 64000 --max_samples 128000 \
    --rollout_batch_size 128 --n_samples_per_prompt 8 --train_batch_size 1024 --dynamic_filtering \
    --advantage_estimator reinforce_baseline --actor_learning_rate 5e-7 \
    --use_kl_loss --init_kl_coef 1e-5 --kl_estimator k2 --enable_vllm_is_correction --vllm_is_correction_type icepop \
    --async_train --partial_rollout --colocate_all_models --actor_num_gpus_per_node 4 --ring_attn_size 2 \
    --vllm_num_engines 2 --vllm_tensor_parallel_size 2 --enforce_eager \
    --zero_stage 3 --gradient_checkpointing --deepspeed_enable_sleep \
    --use_dynamic_batch --train_max_tokens_per_gpu 16192 --rollout_max_tokens_per_gpu 32768 \
    --save_path "$SAVE_PATH" --ckpt_path "$SAVE_PATH/ckpt" --use_tensorboard "$SAVE_PATH/runs" \
    --load_checkpoint --save_steps 10 --save_hf_ckpt "$@"
