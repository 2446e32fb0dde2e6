# A 135M model learns which arm pays more, on a laptop's CPU.
defaults: [_1_bandit, _self_]

model_path: HuggingFaceTB/SmolLM2-135M-Instruct
micro_batch_size_per_gpu: null

agent_proxy:
  enable_think: false
  reward_normalization:
    method: mean

es_manager:
  train:
    group_size: 8
  val:
    env_groups: 64
    env_configs:
      n_groups: [32, 32]

actor_rollout_ref:
  actor:
    entropy_coeff: 0.0
    optim:
      lr: 1.0e-5
  rollout:
    response_length: 8
    rollout_filter_ratio: 0.5

algorithm:
  adv_estimator: grpo

trainer:
  experiment_name: laptop_bandit
  total_training_steps: 10
  test_freq: 5
