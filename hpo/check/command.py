"""The `hpo check` command. It runs each check in isolation, prints a line for each result, and writes the report."""

import argparse
import json
import logging
import math
import os
import platform
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import IO, Any

from hpo import atomic
from hpo.check.catalogue import CHECKS, Check, perform
from hpo.check.isolation import isolated
from hpo.check.machine import installed_versions
from hpo.check.results import Result, Status
from hpo.check.trial import Trial, scratch_folder
from hpo.config.command_line import job_parser
from hpo.config.gpus import find_driver
from hpo.config.loading import BASE_CONFIG, load_config
from hpo.config.redaction import redact, redact_message
from hpo.config.saving import argument_without_secrets, arguments_without_secrets
from hpo.errors import HpoError, WorkerError, printable
from hpo.families.model_config import local_model_config
from hpo.plan.passes import resolve_passes
from hpo.subprocesses import end_of
from hpo.trainer.main_ppo import as_command
from hpo.trainer.placement import placed

logger = logging.getLogger(__name__)

_LOG_BYTES = 20_000
_VARIABLES = ("CUDA_", "NCCL_", "PYTORCH_", "TORCH_")
_DESCRIPTION = """Test this machine with a job's own settings, on a small model of the job's shape.
It needs no data, and downloads no weights. The exit status is 0 only if no check failed."""


def main(argv: Sequence[str]) -> None:
    options = _parse(argv)
    with as_command():
        job = load_config(options.overrides, options.config_name, options.config_path)
        with placed(job) as layout:
            resolve_passes(job, layout)  # Refuse any settings that the job itself would refuse.
        with scratch_folder(job) as folder:
            trial, entries = Trial.of(job, layout, folder), list[dict[str, Any]]()
            write = partial(_write_report, options.out, argv, trial, entries)
            write()  # Write once now, so that an unwritable path fails before any check runs.
            for entry in _run(trial, options.only, options.timeout):
                entries.append(entry)
                write()
    counts = Counter(result["status"] for entry in entries for result in entry["results"])
    summary = f"{counts[Status.OK]} passed, {counts[Status.FAILED]} failed, {counts[Status.SKIPPED]} skipped."
    logger.info(f"\n{summary} To report a fault, attach {printable(str(options.out))}")
    if counts[Status.FAILED]:
        sys.exit(1)


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = job_parser(_DESCRIPTION, BASE_CONFIG, "ppo_trainer, quickstart")
    parser.prog = "hpo check"
    names = [check.name for check in CHECKS]
    parser.add_argument("-o", "--out", type=Path, default=Path("hpo-check.json"), help="the report, a .json file")
    parser.add_argument("--only", action="append", choices=names, help="run this check and those that it needs")
    parser.add_argument("--timeout", type=float, help="seconds for each check (default: 300, and 900 for the engine)")
    options = parser.parse_intermixed_args(list(argv))
    options.out = options.out.expanduser().absolute()
    if options.out.suffix.lower() != ".json":
        parser.error("--out must name a file that ends in .json")
    if options.timeout is not None and not options.timeout > 0:
        parser.error("--timeout must be above 0")
    return options


def _run(trial: Trial, only: list[str] | None, seconds: float | None) -> Iterator[dict[str, Any]]:
    """Yield each check's entry in the report."""
    chosen = [check for check in CHECKS if not only or check.name in only]
    wanted, failed = {name for check in chosen for name in (check.name, *check.needs)}, set[str]()
    for check in (check for check in CHECKS if check.name in wanted):
        results, start = [], time.monotonic()
        with tempfile.TemporaryFile("a+b") as log:
            for result in _results(replace(check, seconds=seconds or check.seconds), trial, failed, log):
                logger.info(result)
                results.append(result)
            output = end_of(log, _LOG_BYTES)
        entry = {
            "name": check.name,
            "seconds": round(time.monotonic() - start, 1),
            "results": [*map(_as_json, results)],
        }
        if any(result.status is Status.FAILED for result in results):
            failed.add(check.name)
            entry["log"] = redact_message(output)
        yield entry


def _results(check: Check, trial: Trial, failed: set[str], log: IO[bytes]) -> Iterator[Result]:
    blocked = next((f"the {name} check failed" for name in check.needs if name in failed), None)
    if reason := (check.why_not and check.why_not(trial)) or blocked:
        yield Result(check.name, Status.SKIPPED, reason)
        return
    try:
        yield from isolated(partial(perform, check, trial), check.seconds, log)
    except WorkerError as error:
        yield check.failure(str(error))


def _as_json(result: Result) -> dict[str, Any]:
    """Return the result's fields. NaN and infinity, which JSON lacks, become null but remain in the text."""
    fields = asdict(replace(result, text=redact_message(result.text))).items()
    return {name: None if isinstance(value, float) and not math.isfinite(value) else value for name, value in fields}


def _write_report(path: Path, argv: Sequence[str], trial: Trial, entries: list[dict[str, Any]]) -> None:
    driver = find_driver()
    variables = [f"{name}={value}" for name, value in os.environ.items() if name.startswith(_VARIABLES)]
    report = {
        "arguments": arguments_without_secrets(argv),
        "platform": platform.platform(),
        "versions": {"python": platform.python_version(), **installed_versions()},
        "driver": driver and asdict(driver),
        "environment": [*map(argument_without_secrets, variables)],
        "model": redact(local_model_config(trial.model)),
        "checks": entries,
    }
    try:
        atomic.write_text(path, json.dumps(report, indent=1))
    except OSError as error:
        raise HpoError(f"Cannot write the report {path}: {error}. Name another file with --out.") from error
