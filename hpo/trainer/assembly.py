"""Carrying out a plan, with the job of its kind."""

import logging
from contextlib import ExitStack
from dataclasses import replace

from hpo.batch.building import registered_columns
from hpo.checkpoint.checkpoints import Checkpoints, latest_in
from hpo.config.schema import JobKind
from hpo.errors import WorkerError, printable
from hpo.plan.run_plan import RunPlan
from hpo.runtime.determinism import make_torch_deterministic
from hpo.seeding import seed_global_generators
from hpo.tracking.logger import Metrics
from hpo.trainer.generation_job import GenerationJob
from hpo.trainer.job import Job
from hpo.trainer.rl_job import RLJob
from hpo.trainer.sft_job import SFTJob

logger = logging.getLogger(__name__)

_JOBS: dict[JobKind, type[Job]] = {"rl": RLJob, "sft": SFTJob, "generate": GenerationJob}


def run_plan(plan: RunPlan) -> Metrics:
    """Carry the plan out, starting again after a worker's failure as often as `trainer.max_restarts` allows."""
    config = plan.config
    registered_columns(config)  # It raises for an unknown column, before any model is loaded.
    restart = 0
    while True:
        restart += 1
        seed_global_generators(config.trainer.seed, "start")
        with ExitStack() as resources:
            if plan.layout.device == "cpu":
                resources.callback(make_torch_deterministic())
            job = _JOBS[config.kind](replace(plan, config=config), resources)
            try:
                return job.run()
            except WorkerError as error:
                if restart > config.trainer.max_restarts:
                    raise
                notice = f"{error}\nRestart {restart} of {config.trainer.max_restarts}."
                logger.warning(printable(notice))
        # Whatever checkpoint the run began with, it now goes on from its own latest.
        if job.owns_directory and latest_in(Checkpoints(config.trainer).folder):
            config = replace(config, trainer=replace(config.trainer, resume_mode="auto"))
