"""The interface of a destination for metrics."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hpo.config.schema import Config

Metrics = dict[str, float]
SAMPLE_COLUMNS = ["input", "output", "score"]


@dataclass(frozen=True)
class RunInfo:
    config: Config
    folder: Path
    first_step: int  # The number of steps already taken, which is above 0 after a resume.
    total_steps: int

    def stored_id(self, file: Path) -> str | None:
        """Return the id that a tracker gave this run, if the run is being resumed."""
        return file.read_text(encoding="utf-8").strip() if self.first_step and file.exists() else None


class Logger(ABC):
    @abstractmethod
    def log(self, step: int, metrics: Metrics) -> None:
        """Record metrics. The same step may be logged again with further metrics."""

    @abstractmethod
    def log_samples(self, step: int, samples: list[dict[str, Any]]) -> None:
        """Show validation samples, each with an `input`, an `output` and a `score`."""

    @abstractmethod
    def close(self, failed: bool) -> None: ...


class Service(Logger):
    """A logger that may fail or hang. Its constructor only checks for errors that the user must fix, so cannot hang."""

    @abstractmethod
    def start(self) -> None: ...

    def abandon(self) -> None:
        """End whatever would keep the process from exiting. Another thread calls this while a call hangs."""
