"""The interface of a destination for metrics."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hpo.config.schema import Config

Metrics = dict[str, float]


@dataclass(frozen=True)
class RunInfo:
    config: Config
    folder: Path
    first_step: int  # The steps already taken: above 0 after a resume.
    total_steps: int


class Logger(ABC):
    @abstractmethod
    def log(self, step: int, metrics: Metrics) -> None:
        """Record metrics. A step may be logged again, with more of them."""

    @abstractmethod
    def log_samples(self, step: int, samples: list[dict[str, Any]]) -> None:
        """Show validation samples, each with an `input`, an `output` and a `score`."""

    @abstractmethod
    def close(self, failed: bool) -> None: ...


class Service(Logger):
    """A logger that can be out of order. Building one only checks what the user must mend, and cannot hang."""

    @abstractmethod
    def start(self) -> None: ...

    def abandon(self) -> None:
        """Called from another thread while a call hangs: end whatever would keep the process from exiting."""
