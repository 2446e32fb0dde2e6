# StarPO-S on Sokoban. The defaults of the other keys are in ../schema.py.
defaults:
  - envs
  - _self_

es_manager:
  val:
    env_groups: 256
    group_size: 1
    env_configs:
      n_groups: [256]

actor_rollout_ref:
  actor:
    clip_ratio_low: 0.2
    clip_ratio_high: 0.28
    entropy_coeff: 0.001
    kl_loss_coef: 0.0
    kl_loss_type: kl
  rollout:
    response_length: 400
    max_model_len: 3600
    rollout_filter_ratio: 0.25
    val_kwargs:
      do_sample: true
      temperature: 0.5

algorithm:
  kl_ctrl:
    kl_coef: 0.0

trainer:
  project_name: ragen
  experiment_name: test
  n_gpus_per_node: 1
  total_training_steps: 200
  total_epochs: 1000000  # The problems never run out.
  test_freq: 10
