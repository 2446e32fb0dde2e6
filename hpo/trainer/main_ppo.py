"""`python -m hpo.trainer.main_ppo key=value ...` trains a model."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from hpo.config.command_line import parse_command_line
from hpo.config.dialect import BASE_CONFIG, Dialect
from hpo.config.schema import Config
from hpo.errors import exit_on_error
from hpo.runtime.stopping import handling_stops, stop_at_once
from hpo.trainer.running import run_job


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
        run_ppo(parse_command_line(argv, default_config, defaults))


if __name__ == "__main__":
    main()
