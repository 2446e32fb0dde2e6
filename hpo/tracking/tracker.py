"""One call that reaches every logger."""

from collections.abc import Callable
from typing import Any

from hpo.tracking.console import ConsoleLogger
from hpo.tracking.logger import Logger, Metrics, RunInfo
from hpo.tracking.metrics_file import MetricsFile
from hpo.tracking.services import TensorBoardLogger, WandbLogger

# The console is last, so that its bar starts after the others have printed their greetings.
_LOGGERS: dict[str, Callable[[RunInfo], Logger]] = {
    "wandb": WandbLogger,
    "tensorboard": TensorBoardLogger,
    "console": ConsoleLogger,
}


class Tracker:
    def __init__(self, run: RunInfo, file: MetricsFile) -> None:
        self._file = file
        self._loggers = [create(run) for name, create in _LOGGERS.items() if name in run.config.trainer.logger]

    def log(self, step: int, metrics: Metrics) -> None:
        self._file.log(step, metrics)
        for logger in self._loggers:
            logger.log(step, metrics)

    def log_samples(self, step: int, samples: list[dict[str, Any]]) -> None:
        for logger in self._loggers:
            logger.log_samples(step, samples)

    def __enter__(self) -> "Tracker":
        return self

    def __exit__(self, error_class: type[BaseException] | None, *_: object) -> None:
        for logger in reversed(self._loggers):
            logger.close(failed=error_class is not None)
