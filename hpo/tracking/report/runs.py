"""What the page shows of each run directory."""

import json
import math
import os
import sys
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import yaml

from hpo.config.keys import leaves
from hpo.config.saving import tree_without_secrets
from hpo.config.schema import OUTPUT_FOLDERS
from hpo.errors import HpoError
from hpo.tracking.metrics_file import MetricsFile
from hpo.tracking.report.signs import warning_signs
from hpo.tracking.samples_file import SamplesFile
from hpo.tracking.terminal import warn

# Each chart offers the metrics that match its patterns, and starts with the first.
_CHARTS = {
    "Reward": ("critic/score/mean", "critic/rewards/mean", "reward/*/mean", "reward/error_rate"),
    "Loss": ("train/loss", "distillation/loss", "distillation/*"),
    "Validation": ("val-core/*/mean@*", "val-core/*", "val-env/*", "val/loss"),
    "Length": ("response_length/mean", "response_length/*", "prompt_length/mean", "episode/turns/mean"),
    "Entropy": ("actor/entropy",),
    "KL": ("actor/kl_loss", "actor/reward_kl_penalty", "actor/ppo_kl", "rollout_corr/kl"),
    "Engine mismatch": ("rollout/logprob_diff_mean", "rollout/logprob_diff_max", "rollout/staleness_*"),
}
_MOST_POINTS = 500
_SEEDS = ("trainer.seed", "data.seed")
_NAMES_AND_PLACES = tuple(
    f"trainer.{name}"
    for name in ("experiment_name", "default_local_dir", "resume_mode", "resume_from_path", *OUTPUT_FOLDERS)
)


def find_runs(names: Sequence[Path]) -> list[Path]:
    """Return the run directories that a user named, without duplicates. Raise for a folder that holds no run."""
    for folder in (folders := [folder for name in names for folder in _runs_in(name.expanduser())]):
        if not folder.is_dir():
            raise HpoError(f"{folder} is not a folder. Name a run directory (trainer.default_local_dir).")
        if not (file := MetricsFile(folder)).path.exists():
            near = [*sorted(folder.glob("*/metrics.jsonl")), *folder.resolve().parent.glob("metrics.jsonl")]
            hint = f" Did you mean {near[0].parent}?" if near else ""
            raise HpoError(f"{folder} is not a run directory: it has no metrics.jsonl.{hint}")
        if not file.steps:
            raise HpoError(f"{file.path} holds no step.")
    return list(dict.fromkeys(folder.resolve() for folder in folders))


def _runs_in(folder: Path) -> list[Path]:
    """Return the runs of a folder that holds several, as a sweep's does, or else the folder itself."""
    inside = sorted(file.parent for file in folder.glob("*/metrics.jsonl"))
    return inside if len(inside) > 1 and not (folder / "metrics.jsonl").exists() else [folder]


def read_runs(folders: Sequence[Path]) -> dict[str, Any]:
    folders = [folder.resolve() for folder in folders]
    above = os.path.commonpath([folder.parent for folder in folders])
    tables = [MetricsFile(folder).rows() for folder in folders]
    names = sorted({name for table in tables for row in table.values() for name in row})
    charts = {
        title: list(dict.fromkeys(name for pattern in patterns for name in names if fnmatchcase(name, pattern)))
        for title, patterns in _CHARTS.items()
    }
    # A run that has a loss to watch may have no reward and no engine.
    charts = {title: own for title, own in charts.items() if own or (title != "Loss" and not charts["Loss"])}
    shown = {name for chart in charts.values() for name in chart}
    shown |= {name for name in names if name.startswith(("timing_s/", "perf/tokens_"))}
    configs = [_config(folder / "config.yaml") for folder in folders]
    runs = [
        {
            "name": str(folder.relative_to(above)),
            "last_step": max(table, default=0),
            "series": {name: _series(table, name, whole=name in shown) for name in names if name != "step"},
            "config": config,
            "samples": SamplesFile(folder).read(),
            "signs": warning_signs(table, config),
        }
        for folder, table, config in zip(folders, tables, configs, strict=True)
    ]
    return {"charts": charts, "runs": runs, "seeds": _seed_groups(configs)}


def _seed_groups(configs: Sequence[dict[str, str]]) -> list[list[int]]:
    """Return the numbers of the runs that are one experiment under different seeds, for each such experiment."""
    groups: dict[str, dict[tuple[str | None, ...], int]] = {}
    for number, config in enumerate(configs):
        experiment = {key: value for key, value in config.items() if key not in (*_SEEDS, *_NAMES_AND_PLACES)}
        groups.setdefault(json.dumps(experiment, sort_keys=True), {}).setdefault(tuple(map(config.get, _SEEDS)), number)
    return [list(by_seed.values()) for by_seed in groups.values() if len(by_seed) > 1]


def _series(table: dict[int, dict[str, Any]], name: str, whole: bool) -> list[tuple[int, float | None]]:
    """Unless `whole`, a long series keeps evenly spaced steps and the last, so that the page stays small."""
    steps = [step for step in sorted(table) if name in table[step]]
    if not whole and len(steps) > _MOST_POINTS:
        steps = [*steps[: -1 : math.ceil(len(steps) / _MOST_POINTS)], steps[-1]]
    return [(step, _rounded(table[step][name])) for step in steps]


def _rounded(value: Any) -> float | None:
    """Return the value to six significant digits, or None if it is not a finite number."""
    return float(f"{value:.6g}") if isinstance(value, int | float) and abs(value) <= sys.float_info.max else None


def _config(path: Path) -> dict[str, str]:
    try:
        tree = yaml.load(path.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except FileNotFoundError:
        return {}
    except yaml.YAMLError:
        warn(f"{path} is not valid YAML, so the report leaves it out.")
        return {}
    # An earlier version may have left a secret in the file.
    return {
        name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
        for name, value in leaves(tree_without_secrets(tree) if isinstance(tree, dict) else {})
    }
