"""Starting a job under torchrun, as verl's SFT scripts do."""

import logging
import os
from dataclasses import replace

from hpo.config.schema import Config
from hpo.errors import ConfigError

logger = logging.getLogger(__name__)

_RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def _is_under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def is_spare_process() -> bool:
    """Return whether this process should just exit. torchrun's first becomes the controller, and starts the workers."""
    return _is_under_torchrun() and os.environ["LOCAL_RANK"] != "0"


def with_torchruns_workers(config: Config) -> Config:
    """Give the job a worker for each of torchrun's processes."""
    if not _is_under_torchrun():
        return config
    trainer, processes = config.trainer, int(os.environ["LOCAL_WORLD_SIZE"])
    if int(os.environ["WORLD_SIZE"]) > processes or trainer.nnodes > 1:
        raise ConfigError(
            "torchrun can start a job on one node only. For several, start a Ray cluster, and run this command once "
            "without torchrun, with trainer.nnodes."
        )
    if trainer.n_gpus_per_node not in (None, processes):
        logger.info(f"trainer.n_gpus_per_node={trainer.n_gpus_per_node} is unused: torchrun asks for {processes}.")
    return replace(config, trainer=replace(trainer, n_gpus_per_node=processes))


def leave_torchrun() -> None:
    """Drop torchrun's variables, so that the workers get their own."""
    if _is_under_torchrun():
        for name in [name for name in os.environ if name in _RANK_VARIABLES or name.startswith("TORCHELASTIC_")]:
            del os.environ[name]
