"""Sending metrics to every logger and to the files that are always written. A failure of either never stops a run."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from hpo.tracking.console import ConsoleLogger
from hpo.tracking.guarded import GuardedLogger
from hpo.tracking.logger import Logger, Metrics, RunInfo, Service
from hpo.tracking.metrics_file import MetricsFile
from hpo.tracking.mlflow_logger import MLflowLogger
from hpo.tracking.report import write_report
from hpo.tracking.samples_file import SamplesFile
from hpo.tracking.services import TensorBoardLogger, WandbLogger
from hpo.tracking.swanlab_logger import SwanLabLogger
from hpo.tracking.terminal import NonFatalErrors

_SERVICES: dict[str, Callable[[RunInfo], Service]] = {
    "wandb": WandbLogger,
    "tensorboard": TensorBoardLogger,
    "mlflow": MLflowLogger,
    "swanlab": SwanLabLogger,
}
_REFRESH_SECONDS = 300  # The report is refreshed this often, even if the run seldom saves.


class Tracker:
    def __init__(self, run: RunInfo, file: MetricsFile) -> None:
        self._folder, self._file, self.samples = run.folder, file, SamplesFile(run.folder)
        self._non_fatal, self._reported_at = NonFatalErrors(), -math.inf
        with self._non_fatal.tolerating(f"write {self.samples.path}"):
            self.samples.keep(file.steps)  # The metrics have been rewound already.
        wanted = run.config.trainer.logger
        services = {name: create(run) for name, create in _SERVICES.items() if name in wanted}
        self._loggers: list[Logger] = [GuardedLogger(name, service) for name, service in services.items()]
        if "console" in wanted:  # Last, so that its bar starts after the others have printed their greetings.
            self._loggers.append(ConsoleLogger(run))

    def log(self, step: int, metrics: Metrics) -> None:
        with self._non_fatal.tolerating(f"write {self._file.path}"):
            self._file.log(step, metrics)
        for logger in self._loggers:
            logger.log(step, metrics)
        if "timing_s/save_checkpoint" in metrics or time.monotonic() - self._reported_at > _REFRESH_SECONDS:
            self._write_report()

    def log_samples(self, step: int, samples: list[dict[str, Any]]) -> None:
        for logger in self._loggers:
            logger.log_samples(step, samples)

    def _write_report(self) -> None:
        path = self._folder / "report.html"
        with self._non_fatal.tolerating(f"write {path}"):
            write_report([self._folder], path)
        self._reported_at = time.monotonic()

    def __enter__(self) -> "Tracker":
        return self

    def __exit__(self, error_class: type[BaseException] | None, *_: object) -> None:
        with ExitStack() as closing:  # Write the files first, since a service may keep the run waiting.
            for logger in self._loggers:
                closing.callback(logger.close, failed=error_class is not None)
            with self._non_fatal.tolerating(f"write {self._file.path}"):
                self._file.flush()
            self._write_report()
