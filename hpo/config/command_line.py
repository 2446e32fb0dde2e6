"""Hydra's command line, for every command that takes a job's keys."""

import argparse
from collections.abc import Mapping, Sequence
from typing import Any

from hpo.config.dialect import BASE_CONFIG
from hpo.config.key_reference import key_reference
from hpo.config.loading import load_config
from hpo.config.schema import Config

PRESETS = "ppo_trainer, quickstart, quickstart_vision, quickstart_distillation"


def parse_command_line(
    argv: Sequence[str] | None = None, default_config: str = BASE_CONFIG, defaults: Mapping[str, Any] | None = None
) -> Config:
    options = read_arguments(argv, default_config, PRESETS, key_reference())
    return load_config(options.overrides, options.config_name, options.config_path, defaults)


def read_arguments(
    argv: Sequence[str] | None,
    default_config: str,
    presets: str,
    keys: str,
    description: str = "Train a language model with reinforcement learning.",
    may_sweep: bool = False,
) -> argparse.Namespace:
    """Parse `argv` into `overrides`, `config_name` and `config_path`. `presets` and `keys` are shown by --help."""
    parser = job_parser(description, default_config, presets)
    parser.epilog = keys
    if may_sweep:
        parser.add_argument(
            "--multirun", "-m", action="store_true", help="run each combination of values such as a=1,2"
        )
    return parser.parse_intermixed_args(argv)


def job_parser(description: str, default_config: str, presets: str) -> argparse.ArgumentParser:
    """Return a parser of the arguments that describe a job."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="any of the job's keys")
    parser.add_argument("--config-name", "-cn", default=default_config, help=f"{presets}, or your YAML")
    parser.add_argument("--config-path", "-cp", "--config-dir", "-cd", help="the folder of your YAML")
    return parser
