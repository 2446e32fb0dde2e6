"""`python -m hpo.trainer.main_ppo key=value ...` trains a model."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from hpo.config.command_line import parse_command_line
from hpo.config.loading import BASE_CONFIG
from hpo.config.redaction import redact_message
from hpo.config.schema import Config
from hpo.config.validation import validate
from hpo.data.survey import survey_images
from hpo.errors import ConfigError, escape_unencodable_output, exit_on_error
from hpo.plan.description import describe
from hpo.plan.parts import learn_about_parts
from hpo.plan.preflight import obstacles
from hpo.plan.run_plan import RunPlan
from hpo.runtime.stopping import handling_stops, stop_at_once
from hpo.trainer.edited_code import use_edited_code
from hpo.trainer.placement import placed

logger = logging.getLogger("hpo.trainer.main_ppo")


def run_ppo(config: Config) -> dict[str, float]:
    """Print the plan and, unless this is a dry run, carry it out. Returns the last metrics that it logged."""
    escape_unencodable_output()
    use_edited_code()
    validate(config)  # A caller may have changed it since it was loaded.
    images = survey_images(config) if config.trainer.dry_run else None
    if images:
        config = config.showing_images()
    if not config.trainer.dry_run:
        learn_about_parts(config)
    with placed(config) as layout:
        return _show_and_run(RunPlan.resolve(config, layout, images))


def _show_and_run(plan: RunPlan) -> dict[str, float]:
    is_dry, layout = plan.config.trainer.dry_run, plan.layout
    if not is_dry and (problems := obstacles(plan.config, layout)):
        raise ConfigError("\n".join(problems))
    logger.info(redact_message(describe(plan)) + "\n")
    if is_dry:
        return {}
    from hpo.trainer.assembly import run_plan  # Only now, because they import torch.
    from hpo.workers.node import check_gpu

    if layout.device == "cuda" and layout.launcher == "inline":
        check_gpu(layout)
    return run_plan(plan)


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
