"""`hpo generate key=value ...` samples from a model, and writes the samples and their scores to `data.output_path`."""

from collections.abc import Sequence

from hpo.config.command_line import PRESETS, read_arguments
from hpo.config.dialect import BASE_CONFIG
from hpo.config.generation_dialect import GenerationDialect
from hpo.config.loading import load_config
from hpo.trainer.main_ppo import as_command
from hpo.trainer.running import run_job

_DESCRIPTION = "Sample from a model for each row of data.train_files, and write the samples to data.output_path."
_KEYS = "The other keys are those of an RL job. See: python -m hpo.trainer.main_ppo --help"


def main(argv: Sequence[str] | None = None) -> None:
    with as_command():
        options, dialect = read_arguments(argv, BASE_CONFIG, PRESETS, _KEYS, _DESCRIPTION), GenerationDialect()
        run_job(load_config(options.overrides, options.config_name, options.config_path, None, dialect), dialect)


if __name__ == "__main__":
    main()
