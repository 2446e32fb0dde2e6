# Teaches a 135M model to use the tool of lookup.py. That program needs: pip install openai
defaults:
  - quickstart
  - _self_

data:
  train_files: generated:blank/lookup/64
  val_files: generated:blank/lookup/16
  train_batch_size: 2
  max_prompt_length: 256
  max_response_length: 128

actor_rollout_ref:
  rollout:
    agent:
      command: python examples/agents/lookup.py
      max_turn_tokens: 32

trainer:
  total_training_steps: 12
  test_freq: 6
  experiment_name: lookup
