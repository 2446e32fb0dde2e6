#!/usr/bin/env bash
# DAPO teaches a 135M model to add, on a laptop's CPU. It ends early once few groups are left to learn from.
# Further arguments are overrides.
set -euo pipefail

exec "${PYTHON:-python}" -m recipe.dapo.main --config-name quickstart \
    algorithm.filter_groups.enable=true algorithm.filter_groups.metric=acc \
    reward_model.overlong_buffer.enable=true reward_model.overlong_buffer.len=2 \
    reward_model.overlong_buffer.penalty_factor=0.1 \
    actor_rollout_ref.actor.ppo_mini_batch_size=2 \
    trainer.total_epochs=1 trainer.experiment_name=dapo-laptop "$@"
