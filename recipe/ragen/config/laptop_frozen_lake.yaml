# A 135M model learns to cross a small lake that does not slip, in two turns, on a laptop's CPU.
defaults: [laptop_bandit, _self_]

agent_proxy:
  max_turn: 2

custom_envs:
  FrozenLake:
    max_actions_per_traj: 2
    env_instruction: >-
      Walk to the goal, by <answer>Left</answer>, <answer>Down</answer>, <answer>Right</answer> or <answer>Up</answer>.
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
