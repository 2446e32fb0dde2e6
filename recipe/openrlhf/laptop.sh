#!/usr/bin/env bash
# The same algorithm teaches a 135M model to add on a laptop's CPU, where generation takes turns with training.
# Further arguments are flags or overrides.
set -euo pipefail

exec "${PYTHON:-python}" -m recipe.openrlhf.main \
    --pretrain HuggingFaceTB/SmolLM2-135M-Instruct --prompt_data generated:addition/train --input_key prompt \
    --apply_chat_template --max_len 76 --max_new_tokens 12 \
    --rollout_batch_size 4 --n_samples_per_prompt 8 --train_batch_size 32 --use_dynamic_batch \
    --advantage_estimator reinforce_baseline --actor_learning_rate 1e-5 --init_kl_coef 0 \
    --enable_vllm_is_correction --vllm_is_correction_type icepop \
    --async_train --partial_rollout --actor_num_gpus_per_node 1 --zero_stage 3 \
    --save_path checkpoints/hpo/openrlhf-laptop --ckpt_path checkpoints/hpo/openrlhf-laptop/ckpt \
    actor_rollout_ref.rollout.name=torch actor_rollout_ref.rollout.enable_resource_pool=false \
    data.val_files=generated:addition/test trainer.test_freq=5 "$@"
