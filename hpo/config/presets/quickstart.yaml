# Teaches a 135M model to add single digits, in a few minutes on a laptop's CPU.
defaults:
  - ppo_trainer
  - _self_

data:
  train_files: generated:addition/train
  val_files: generated:addition/test
  train_batch_size: 4
  max_prompt_length: 64
  max_response_length: 12

actor_rollout_ref:
  model:
    path: HuggingFaceTB/SmolLM2-135M-Instruct
  actor:
    optim:
      lr: 1.0e-5
  rollout:
    n: 8

algorithm:
  adv_estimator: grpo

trainer:
  n_gpus_per_node: 1
  total_training_steps: 15
  test_freq: 5
  experiment_name: quickstart
