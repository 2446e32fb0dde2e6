"""`python -m hpo.trainer.sft_trainer key=value ...` fine-tunes a model on given replies."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hpo.config.command_line import read_arguments
from hpo.config.key_reference import sft_key_reference
from hpo.config.loading import load_config
from hpo.config.schema import Config
from hpo.config.sft_dialect import SFTDialect
from hpo.errors import HpoError
from hpo.trainer.main_ppo import as_command
from hpo.trainer.running import run_job
from hpo.trainer.sweep import run_sweep
from hpo.trainer.torchrun import is_spare_process, leave_torchrun, with_torchruns_workers

_DIALECT = SFTDialect()
_BASE = _DIALECT.base_names[0]


@contextmanager
def _errors_respelt() -> Iterator[None]:
    try:
        yield
    except HpoError as error:
        error.args = (_DIALECT.respelt(str(error)),)
        raise


def load_sft_config(
    overrides: Sequence[str] = (),
    config_name: str = _BASE,
    config_path: str | Path | None = None,
    defaults: Mapping[str, Any] | None = None,
) -> Config:
    """Return the job that these of verl's SFT keys describe. The arguments are those of `load_config`."""
    with _errors_respelt():
        return load_config(overrides, config_name, config_path, defaults, _DIALECT)


def run_sft(config: Config) -> dict[str, float]:
    """Print the plan and, unless this is a dry run, carry it out. Returns the last metrics that it logged."""
    with _errors_respelt():
        return run_job(config, _DIALECT)


def main(argv: Sequence[str] | None = None, defaults: Mapping[str, Any] | None = None) -> None:
    if is_spare_process():
        return
    with as_command():
        options = read_arguments(argv, _BASE, _BASE, sft_key_reference(), "Fine-tune a model on given replies.", True)

        def load(overrides: Sequence[str]) -> Config:
            return with_torchruns_workers(
                load_sft_config(overrides, options.config_name, options.config_path, defaults)
            )

        def run(config: Config) -> dict[str, float]:
            leave_torchrun()  # By now a sweep has loaded every config.
            return run_sft(config)

        if options.multirun:
            run_sweep(options.overrides, load, run)
        else:
            run(load(options.overrides))


if __name__ == "__main__":
    main()
