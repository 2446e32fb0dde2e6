"""A short line a step, under a progress bar when the output is a terminal."""

import time
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from hpo.errors import escape_unencodable_output, printable
from hpo.tracking.logger import Logger, Metrics, RunInfo

_SHOWN = (
    *("critic/score/mean", "train/loss", "distillation/loss", "response_length/mean", "actor/entropy"),
    *("actor/grad_norm", "train/grad_norm", "timing_s/step"),
)
_SHOWN_UNLESS_ZERO = ("reward/error_rate", "actor/skipped_updates", "critic/skipped_updates")


class ConsoleLogger(Logger):
    def __init__(self, run: RunInfo) -> None:
        self._run = run
        escape_unencodable_output()
        self._console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._has_bar = self._console.is_terminal and run.first_step < run.total_steps
        columns = (
            TextColumn("step"),
            MofNCompleteColumn(),
            BarColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.description}"),
        )
        self._bar = Progress(*columns, console=self._console, refresh_per_second=1, redirect_stderr=False)
        self._task = self._bar.add_task("", total=run.total_steps, completed=run.first_step)
        self._started = time.monotonic()
        if self._has_bar:
            self._bar.start()

    def log(self, step: int, metrics: Metrics) -> None:
        names = [name for name in _SHOWN if name in metrics] + [
            name for name in _SHOWN_UNLESS_ZERO if metrics.get(name)
        ]
        if names:
            left = self._time_left(step)
            self._bar.update(self._task, completed=step, description=left)
            self._print(step, {name: metrics[name] for name in names}, "" if self._has_bar else f" - {left}")
        if validation := {name: value for name, value in metrics.items() if name.startswith(("val-core/", "val/loss"))}:
            self._print(step, validation)
        if step == self._run.first_step:
            self._started = time.monotonic()  # The first validation says nothing about the pace of steps.

    def _time_left(self, step: int) -> str:
        pace = (time.monotonic() - self._started) / max(step - self._run.first_step, 1)
        return f"{timedelta(seconds=round(pace * (self._run.total_steps - step)))} left"

    def _print(self, step: int, metrics: Metrics, ending: str = "") -> None:
        values = (f"{printable(name)}:{value:.3f}" for name, value in metrics.items())
        self._console.print(" - ".join([f"step:{step}", *values]) + ending)

    def log_samples(self, step: int, samples: list[dict[str, Any]]) -> None:
        for sample in samples:  # Print Python literals, so that a model's text cannot control the terminal.
            self._console.print(f"  {sample['input'][-200:]!r} -> {sample['output']!r}: {sample['score']}")

    def close(self, failed: bool) -> None:
        if self._has_bar:
            self._bar.stop()
