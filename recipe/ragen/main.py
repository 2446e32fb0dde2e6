"""`python -m recipe.ragen.main --config-name _2_sokoban key=value ...` stands in for RAGEN's train.py."""

from collections.abc import Sequence

from hpo.trainer.main_ppo import as_command, run_ppo
from recipe.ragen.loading import load_ragen_config


def main(argv: Sequence[str] | None = None) -> None:
    with as_command():
        run_ppo(load_ragen_config(argv))


if __name__ == "__main__":
    main()
