"""A logger for SwanLab, which is an optional dependency."""

import os
from typing import Any

from hpo.config.saving import without_secrets
from hpo.errors import import_extra
from hpo.tracking.logger import Metrics, RunInfo, Service
from hpo.tracking.services import command_line_without_secrets


class SwanLabLogger(Service):
    """SwanLab reads its own variables, such as SWANLAB_API_KEY and SWANLAB_MODE."""

    def __init__(self, run: RunInfo) -> None:
        self._swanlab, self._info = import_extra("swanlab", "swanlab", "trainer.logger=swanlab"), run

    def start(self) -> None:
        config = self._info.config
        with command_line_without_secrets():
            self._swanlab.init(
                project=config.trainer.project_name,
                experiment_name=config.trainer.experiment_name,
                config=without_secrets(config),
                logdir=os.environ.get("SWANLAB_LOG_DIR") or str(self._info.folder / "swanlog"),
            )

    def log(self, step: int, metrics: Metrics) -> None:
        self._swanlab.log(metrics, step=step)

    def log_samples(self, step: int, samples: list[dict[str, Any]]) -> None:
        texts = [
            self._swanlab.Text(f"{each['input']}\n\n{each['output']}", caption=str(each["score"])) for each in samples
        ]
        self._swanlab.log({"val/generations": texts}, step=step)

    def close(self, failed: bool) -> None:
        if failed:  # Older versions take a member of an enum for the state.
            self._swanlab.finish(
                getattr(getattr(self._swanlab, "State", None), "CRASHED", "crashed"), "The run failed."
            )
        else:
            self._swanlab.finish()
