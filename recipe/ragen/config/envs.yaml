custom_envs:
  SimpleSokoban:
    env_type: sokoban
    max_actions_per_traj: 10
    env_instruction: &sokoban >-
      This is Sokoban. Push every box onto a target. You push a box by walking into it, if the cell behind it is free.
      You cannot pull a box or walk through a wall. An answer looks like <answer>Right</answer>.
    env_config: {dim_x: 6, dim_y: 6, num_boxes: 1, max_steps: 100, search_depth: 300}
  LargerSokoban:
    env_type: sokoban
    max_actions_per_traj: 10
    env_instruction: *sokoban
    env_config: {dim_x: 8, dim_y: 8, num_boxes: 2, max_steps: 100, search_depth: 10}
  SokobanDifferentGridVocab:
    env_type: sokoban
    max_actions_per_traj: 10
    env_instruction: *sokoban
    env_config:
      dim_x: 6
      dim_y: 6
      num_boxes: 1
      max_steps: 100
      search_depth: 30
      grid_lookup: {"0": W, "1": ".", "2": G, "3": C, "4": B, "5": A, "6": "@"}
  FrozenLake:
    env_type: frozen_lake
    max_actions_per_traj: 10
    env_instruction: >-
      Cross the frozen lake to the goal without falling in a hole. The ice may be slippery, and send you to one side.
      An answer looks like <answer>Right</answer>.
  Bandit:
    env_type: bandit
    max_actions_per_traj: 1
    env_config: {lo_arm_name: Phoenix, hi_arm_name: Dragon}
  BanditTest:
    env_type: bandit
    max_actions_per_traj: 1
    env_config: {lo_arm_name: Trader, hi_arm_name: Librarian}
  WebShop:
    env_type: webshop
    max_actions_per_traj: 9
    max_tokens: 200
    env_instruction: You are in an online shop. Find the product that fits the request, choose its options, and buy it.
    env_config: {dataset: small, data_dir: null}
