# Teaches a 256M vision-language model to count the dots in a picture, in about ten minutes on a laptop's CPU.
defaults:
  - ppo_trainer
  - _self_

data:
  train_files: generated:dots/train
  val_files: generated:dots/test
  train_batch_size: 4
  max_prompt_length: 128
  max_response_length: 4
  mm_processor_kwargs:
    do_image_splitting: false

actor_rollout_ref:
  model:
    path: HuggingFaceTB/SmolVLM-256M-Instruct
    enable_gradient_checkpointing: false
  actor:
    freeze_vision_tower: true
    optim:
      lr: 1.0e-5
  rollout:
    n: 16

algorithm:
  adv_estimator: grpo

trainer:
  n_gpus_per_node: 1
  total_training_steps: 24
  test_freq: 12
  experiment_name: quickstart_vision
