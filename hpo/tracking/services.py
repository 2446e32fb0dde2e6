"""Loggers for TensorBoard and Weights & Biases, which are optional dependencies."""

import os
import sys
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from hpo import atomic
from hpo.config.saving import arguments_without_secrets, without_secrets
from hpo.errors import import_extra
from hpo.tracking.logger import SAMPLE_COLUMNS, Metrics, RunInfo, Service
from hpo.tracking.terminal import warn


@contextmanager
def _command_line_without_secrets() -> Iterator[None]:
    """Redact `sys.argv` for the block, since a tracker records it when it starts."""
    arguments, sys.argv = sys.argv, arguments_without_secrets(sys.argv)
    try:
        yield
    finally:
        sys.argv = arguments


class TensorBoardLogger(Service):
    def __init__(self, run: RunInfo) -> None:
        import_extra("tensorboard", "tensorboard", "trainer.logger=tensorboard")
        from torch.utils.tensorboard import SummaryWriter

        named = run.config.trainer.tensorboard_dir or os.environ.get("TENSORBOARD_DIR")
        folder = Path(named).expanduser() if named else run.folder / "tensorboard"
        # Purging hides the steps that are about to be taken again.
        first_new_step = run.first_step + 1 if run.first_step else 0
        self._open = partial(SummaryWriter, folder, purge_step=None if run.config.trainer.val_only else first_new_step)

    def start(self) -> None:
        self._writer = self._open()

    def log(self, step: int, metrics: Metrics) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def log_samples(self, step: int, samples: list[dict[str, Any]]) -> None:
        text = "\n\n".join("\n".join(f"{name}: {sample[name]}" for name in SAMPLE_COLUMNS) for sample in samples)
        self._writer.add_text("val/generations", textwrap.indent(text, "    "), step)  # Indented to avoid Markdown.

    def close(self, failed: bool) -> None:
        self._writer.close()


class WandbLogger(Service):
    def __init__(self, run: RunInfo) -> None:
        self._wandb = import_extra("wandb", "wandb", "trainer.logger=wandb")
        self._info = run

    def start(self) -> None:
        run, id_file = self._info, self._info.folder / "wandb_run_id.txt"
        run_id = run.stored_id(id_file)
        init = partial(
            self._wandb.init,
            project=run.config.trainer.project_name,
            name=run.config.trainer.experiment_name,
            config=without_secrets(run.config),
            dir=os.environ.get("WANDB_DIR") or run.folder,
            id=run_id,
        )
        with _command_line_without_secrets():
            try:
                self._run = init(resume="allow" if run_id else None)
            except Exception as error:
                warn(f"wandb could not start, so it records offline, for `wandb sync` to upload. {error}")
                self._run = init(mode="offline")
        atomic.write_text(id_file, self._run.id)
        # wandb's own step counter cannot go back, so after a resume it would drop the repeated steps.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, metrics: Metrics) -> None:
        self._run.log({"step": step, **metrics})

    def log_samples(self, step: int, samples: list[dict[str, Any]]) -> None:
        rows = [[sample[name] for name in SAMPLE_COLUMNS] for sample in samples]
        self._run.log({"step": step, "val/generations": self._wandb.Table(columns=SAMPLE_COLUMNS, data=rows)})

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))

    def abandon(self) -> None:
        """Kill wandb's child process. At exit, wandb would wait for it for ever, while it waits for the server."""
        for child in psutil.Process().children():
            with suppress(psutil.Error):
                if child.name() == "wandb-core":
                    child.kill()
        with suppress(Exception, SystemExit):  # Teardown fails without that process, but still removes the exit hook.
            self._wandb.teardown()
