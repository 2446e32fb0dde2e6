# A 135M model learns to cross a small lake that does not slip, in up to three turns, on a laptop's CPU.
defaults: [laptop_bandit, _self_]

agent_proxy:
  max_turn: 3

custom_envs:
  FrozenLake:
    max_actions_per_traj: 3
    env_instruction: Walk to the goal.
    env_config: {size: 2, p: 1.0, is_slippery: false}

es_manager:
  train:
    env_groups: 4
    env_configs:
      tags: [FrozenLake]
      n_groups: [4]
  val:
    env_groups: 32
    env_configs:
      tags: [FrozenLake]
      n_groups: [32]

trainer:
  experiment_name: laptop_frozen_lake
  total_training_steps: 15
