defaults: [base, _self_]

es_manager:
  train:
    env_configs:
      tags: [FrozenLake]
  val:
    env_configs:
      tags: [FrozenLake]
