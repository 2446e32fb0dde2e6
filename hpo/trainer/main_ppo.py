"""`python -m hpo.trainer.main_ppo key=value ...` trains a model."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from hpo.config.command_line import PRESETS, read_arguments
from hpo.config.dialect import BASE_CONFIG, Dialect
from hpo.config.key_reference import key_reference
from hpo.config.loading import load_config
from hpo.config.schema import Config
from hpo.errors import exit_on_error
from hpo.runtime.stopping import handling_stops, stop_at_once
from hpo.trainer.running import run_job
from hpo.trainer.sweep import run_sweep


def run_ppo(config: Config) -> dict[str, float]:
    """Print the plan and, unless this is a dry run, carry it out. Returns the last metrics that it logged."""
    return run_job(config, Dialect())


@contextmanager
def as_command() -> Iterator[None]:
    """Wrap the `main` of a command that trains, so that errors and signals end it with a message and a status."""
    with handling_stops(stop_at_once), exit_on_error():
        yield


def main(
    argv: Sequence[str] | None = None, default_config: str = BASE_CONFIG, defaults: Mapping[str, Any] | None = None
) -> None:
    with as_command():
        options = read_arguments(argv, default_config, PRESETS, key_reference(), may_sweep=True)
        load = partial(load_config, config_name=options.config_name, config_path=options.config_path, defaults=defaults)
        if options.multirun:
            run_sweep(options.overrides, load, run_ppo)
        else:
            run_ppo(load(options.overrides))


if __name__ == "__main__":
    main()
