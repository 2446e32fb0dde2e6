# Teaches a 135M model to answer sums as a 360M model does, in a few minutes on a laptop's CPU.
defaults:
  - ppo_trainer
  - _self_

data:
  train_files: generated:addition/train
  val_files: generated:addition/test
  train_batch_size: 8
  max_prompt_length: 64
  max_response_length: 16

actor_rollout_ref:
  model:
    path: HuggingFaceTB/SmolLM2-135M-Instruct
    enable_gradient_checkpointing: false
  actor:
    optim:
      lr: 3.0e-5
  rollout:
    val_kwargs:
      do_sample: true
      temperature: 1.0

distillation:
  enabled: true
  teacher_models:
    teacher_model:
      model_path: HuggingFaceTB/SmolLM2-360M-Instruct
  distillation_loss:
    loss_mode: forward_kl_topk
    use_task_rewards: false

trainer:
  n_gpus_per_node: 1
  total_training_steps: 24
  test_freq: 12
  experiment_name: quickstart_distillation
