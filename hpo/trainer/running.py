"""What every command does with its configuration: check it, print the plan, and carry that out."""

import logging

from hpo.config.dialect import Dialect
from hpo.config.redaction import redact_message
from hpo.config.schema import Config
from hpo.config.validation import validate
from hpo.data.survey import survey_images
from hpo.errors import ConfigError, escape_unencodable_output
from hpo.plan.description import describe
from hpo.plan.parts import learn_about_parts
from hpo.plan.preflight import lasting_obstacles, obstacles
from hpo.plan.run_plan import RunPlan
from hpo.trainer.edited_code import use_edited_code
from hpo.trainer.placement import placed

logger = logging.getLogger("hpo.trainer.main_ppo")


def run_job(config: Config, dialect: Dialect) -> dict[str, float]:
    escape_unencodable_output()
    use_edited_code()
    validate(config)  # A caller may have changed it since it was loaded.
    images = survey_images(config) if config.trainer.dry_run else None
    if images:
        config = config.showing_images()
    if not config.trainer.dry_run:
        learn_about_parts(config)
    with placed(config) as layout:
        return _show_and_run(RunPlan.resolve(config, layout, images), dialect)


def _show_and_run(plan: RunPlan, dialect: Dialect) -> dict[str, float]:
    is_dry, layout = plan.config.trainer.dry_run, plan.layout
    if not is_dry and (problems := obstacles(plan.config, layout)):
        raise ConfigError("\n".join(problems))
    logger.info(dialect.respelt(redact_message(describe(plan))) + "\n")
    if is_dry:
        if problems := lasting_obstacles(plan.config, layout):
            raise ConfigError("\n".join(problems))
        return {}
    from hpo.trainer.assembly import run_plan  # Only now, because they import torch.
    from hpo.workers.node import check_gpu

    if layout.device == "cuda" and layout.launcher == "inline":
        check_gpu(layout)
    return run_plan(plan)
