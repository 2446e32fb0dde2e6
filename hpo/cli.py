"""The `hpo` command, which starts each kind of job and reads what a run has written."""

import argparse
import logging
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from hpo.config.worker_schema import DTYPES
from hpo.errors import HpoError, exit_on_error

logger = logging.getLogger(__name__)

_JOBS = {
    "train": ("hpo.trainer.main_ppo", "train a model with reinforcement learning"),
    "sft": ("hpo.trainer.sft_trainer", "fine-tune a model on given replies"),
    "eval": ("hpo.trainer.evaluation", "score a model or a checkpoint, with pass@k and confidence intervals"),
    "generate": ("hpo.trainer.main_generation_server", "write a model's samples and their scores to a file"),
    "check": ("hpo.check.command", "test this machine with a job's settings, before a long run"),
}


def main(argv: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if argv is None else list(argv)
    if arguments and arguments[0] in _JOBS:  # A job mixes flags and overrides, which a subcommand cannot parse.
        return import_module(_JOBS[arguments[0]][0]).main(arguments[1:])
    parser = argparse.ArgumentParser("hpo", description="For a command's arguments, run: hpo COMMAND --help")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (_, purpose) in _JOBS.items():
        commands.add_parser(name, help=purpose)
    export = commands.add_parser("export", help="write a checkpoint's policy as a Hugging Face folder")
    export.add_argument("checkpoint", type=Path, help="a global_step_N folder, or a run directory for its latest")
    export.add_argument("out", type=Path, help="a new or empty folder")
    lora = export.add_mutually_exclusive_group()
    lora.add_argument("--adapter", action="store_true", help="with LoRA: write the adapter, not the merged model")
    lora.add_argument("--base-model", help="with LoRA: where the model that was adapted is now, if it has moved")
    export.add_argument("--dtype", default="auto", choices=("auto", *DTYPES), help="auto is the type that was stored")
    export.add_argument("--trust-remote-code", action="store_true", help="run the code that comes with the model")
    export.set_defaults(run=_export)
    report = commands.add_parser("report", help="write an HTML page about a run, or one that compares several")
    report.add_argument("runs", type=Path, nargs="+", metavar="RUN_DIR", help="a run's folder, or one of runs")
    report.add_argument("-o", "--out", type=Path, help="by default RUN_DIR/report.html, or ./comparison.html")
    report.set_defaults(run=_report)
    options = parser.parse_args(arguments)
    with exit_on_error():
        options.run(options)


def _export(options: argparse.Namespace) -> None:
    from hpo.checkpoint.export import export_checkpoint  # Imported late, because it imports torch.

    checkpoint, out = options.checkpoint.expanduser(), options.out.expanduser()
    choices = options.adapter, options.base_model, options.trust_remote_code, options.dtype
    found = export_checkpoint(checkpoint, out, *choices)
    logger.info(f"Exported {found} to {out}")


def _report(options: argparse.Namespace) -> None:
    from hpo.tracking.report import find_runs, write_report

    try:
        folders = find_runs(options.runs)
        default = Path("comparison.html")
        if len(options.runs) == 1:
            default = folders[0] / "report.html" if len(folders) == 1 else options.runs[0] / default
        out = (options.out or default).expanduser().absolute()
        if out.suffix.lower() not in (".html", ".htm") or out.is_dir():  # Never overwrite a run's own files.
            raise HpoError(f"--out must name a file that ends in .html, not {out}.")
        write_report(folders, out)
    except OSError as error:
        raise HpoError(f"Could not make the report: {error}") from None
    logger.info(f"Wrote {out}")
