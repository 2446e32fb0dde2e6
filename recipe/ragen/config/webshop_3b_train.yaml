defaults: [base, _self_]

model_path: Qwen/Qwen2.5-3B-Instruct

agent_proxy:
  max_turn: 9
  max_actions_per_turn: 1

es_manager:
  train:
    env_configs:
      tags: [WebShop]
  val:
    env_configs:
      tags: [WebShop]

actor_rollout_ref:
  rollout:
    max_model_len: 15000
    max_num_batched_tokens: 15000
