"""`--multirun`: a run for each combination of the overrides' values, one after another."""

import gc
import logging
import os
import re
from collections.abc import Callable, Sequence
from itertools import compress, product
from pathlib import Path

from hydra.core.override_parser.types import Override

from hpo.config.loading import parse_override
from hpo.config.saving import argument_without_secrets
from hpo.config.schema import OUTPUT_FOLDERS, Config
from hpo.errors import ConfigError, HpoError, printable, user_traceback
from hpo.tracking.report import write_report

logger = logging.getLogger(__name__)

_LONGEST_NAME = 120
_USUAL_GROUPS = re.compile(r"^\+*(actor_rollout_ref\.(actor\.)?|trainer\.|algorithm\.)")  # Names leave them out.


def run_sweep(
    overrides: Sequence[str], load: Callable[[Sequence[str]], Config], run: Callable[[Config], object]
) -> None:
    """Check every run's configuration, and then carry them out. One that fails does not stop the others."""
    choices = [_choices(parse_override(text)) for text in overrides]
    combinations = list(product(*choices))
    configs = [load(combination) for combination in combinations]
    # A lone seed is part of the name too, so that a later command can add a seed to the same sweep.
    in_name = [len(own) > 1 or own[0].lstrip("+").startswith("trainer.seed=") for own in choices]
    names = _names([list(compress(combination, in_name)) for combination in combinations])
    _keep_apart(configs, names)
    failed = []
    for number, (name, config) in enumerate(zip(names, configs, strict=True), 1):
        logger.info(f"Run {number} of {len(configs)}: {name}")
        try:
            run(config)
        except Exception as error:
            reason = str(error) if isinstance(error, HpoError) else user_traceback(error)
            logger.error(f"Error in {name}: {printable(reason)}")
            failed.append(name)
        gc.collect()  # The run's models must be gone before the next run loads its own.
    _compare([Path(config.trainer.default_local_dir).expanduser() for config in configs if not config.trainer.dry_run])
    if failed:
        raise HpoError(f"{len(failed)} of {len(configs)} runs failed: {', '.join(failed)}.")


def _choices(override: Override) -> list[str]:
    if not override.is_sweep_override():
        return [str(override.input_line)]
    if not (override.is_choice_sweep() or override.is_range_sweep()):
        raise ConfigError(f"{override.key_or_group} must list its values, as in a=1,2 or a=range(3).")
    if not (values := list(override.sweep_string_iterator())):
        raise ConfigError(f"{override.key_or_group} has no values to sweep over.")
    return [f"{override.get_key_element()}={value}" for value in values]


def _names(swept: Sequence[Sequence[str]]) -> list[str]:
    """Return a name such as optim.lr-0.001_seed-1 for each run, which needs no quotes in a shell or in an override."""

    def part(text: str) -> str:
        key, _, value = argument_without_secrets(text).partition("=")
        return re.sub(r"[^\w.]+", "-", f"{_USUAL_GROUPS.sub('', key)}-{value}", flags=re.ASCII).strip("-")

    names = ["_".join(map(part, texts))[-_LONGEST_NAME:] or "run" for texts in swept]
    return names if len(set(names)) == len(names) else [f"{number}_{name}" for number, name in enumerate(names, 1)]


def _keep_apart(configs: Sequence[Config], names: Sequence[str]) -> None:
    """Add each run's name to whatever the runs would share: their folders, and their name in the trackers."""
    for trainer in (config.trainer for config in configs if "tensorboard" in config.trainer.logger):
        trainer.tensorboard_dir = trainer.tensorboard_dir or os.environ.get("TENSORBOARD_DIR")
    for key in ("experiment_name", "default_local_dir", *OUTPUT_FOLDERS):
        values = [config.trainer[key] for config in configs]
        if len(set(values)) < max(len(values), 2):
            for config, value, name in zip(configs, values, names, strict=True):
                setattr(config.trainer, key, value and f"{value.rstrip('/')}/{name}")


def _compare(folders: Sequence[Path]) -> None:
    if len(logged := [folder for folder in folders if (folder / "metrics.jsonl").exists()]) > 1:
        write_report(logged, page := logged[0].absolute().parent / "comparison.html")
        logger.info(f"The runs are compared in {page}")
