"""`python -m recipe.dapo.main key=value ...` is `hpo.trainer.main_ppo` with DAPO's defaults."""

from collections.abc import Sequence

from hpo.trainer import main_ppo

DEFAULTS = {
    "algorithm.adv_estimator": "grpo",
    "actor_rollout_ref.actor.clip_ratio_low": 0.2,
    "actor_rollout_ref.actor.clip_ratio_high": 0.28,
    "reward_model.reward_manager": "dapo",
}


def main(argv: Sequence[str] | None = None) -> None:
    main_ppo.main(argv, defaults=DEFAULTS)


if __name__ == "__main__":
    main()
