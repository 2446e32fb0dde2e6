"""A logger for SwanLab, which is an optional dependency."""

import os
from typing import Any

from hpo.config.saving import without_secrets
from hpo.errors import import_extra
from hpo.tracking.logger import Metrics, RunInfo, Service


class SwanLabLogger(Service):
    """SwanLab reads its own variables, such as SWANLAB_API_KEY and SWANLAB_MODE."""

    def __init__(self, run: RunInfo) -> None:
        self._swanlab, self._info = import_extra("swanlab", "swanlab", "trainer.logger=swanlab"), run

    def start(self) -> None:
        config, settings = self._info.config, self._swanlab.Settings
        self._swanlab.init(
            project=config.trainer.project_name,
            name=config.trainer.experiment_name,
            config=without_secrets(config),
            log_dir=os.environ.get("SWANLAB_LOG_DIR") or str(self._info.folder / "swanlog"),
            # That probe reads the command line from /proc, where its secrets cannot be removed.
            settings=settings(probe=settings.Probe(runtime=False)),
        )

    def log(self, step: int, metrics: Metrics) -> None:
        self._swanlab.log(metrics, step=step)

    def log_samples(self, step: int, samples: list[dict[str, Any]]) -> None:
        texts = [
            self._swanlab.Text(f"{each['input']}\n\n{each['output']}", caption=str(each["score"])) for each in samples
        ]
        self._swanlab.log({"val/generations": texts}, step=step)

    def close(self, failed: bool) -> None:
        self._swanlab.finish(*(("crashed", "The run failed.") if failed else ()))
