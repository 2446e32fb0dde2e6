"""`hpo eval MODEL key=value ...` validates a model or a checkpoint once, and prints its scores with intervals."""

import argparse
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from hpo.checkpoint.checkpoints import STATE_FILE, latest_in, read_state
from hpo.config.command_line import PRESETS, job_parser
from hpo.config.dialect import BASE_CONFIG, Dialect
from hpo.config.keys import is_under
from hpo.config.loading import as_override, load_config, parse_override
from hpo.config.schema import Config
from hpo.config.worker_schema import POOL_KEYS
from hpo.errors import ConfigError, printable
from hpo.tracking.metrics_file import MetricsFile
from hpo.trainer.main_ppo import as_command, run_ppo

logger = logging.getLogger(__name__)

_DESCRIPTION = """Score a model on data.val_files: hpo eval [MODEL] key=value ...

MODEL is a Hugging Face folder or hub name, a checkpoint, or a run directory. One from an RL run is scored on that run's
data, with its reward and its agent, unless keys say otherwise. The keys are those of `hpo train`."""
_MODEL, _ROLLOUT = "actor_rollout_ref.model", "actor_rollout_ref.rollout"
_SAMPLING = f"{_ROLLOUT}.val_kwargs"
# What a run's validation depends on. The places of its workers are left to this machine.
_OF_THE_TASK = (_ROLLOUT, "data", "reward_model", "custom_reward_function", "plugins", "sandbox", "trainer.seed")
_ONLY_FOR_TRAINING = ("data.sampler", f"{_ROLLOUT}.rollout_filter_ratio")
_OF_THE_ADAPTER = ("lora_rank", "lora_alpha", "target_modules", "exclude_modules", "lora_adapter_path")


def main(argv: Sequence[str] | None = None) -> None:
    with as_command():
        parser = job_parser(_DESCRIPTION, BASE_CONFIG, PRESETS)
        parser.add_argument("--samples", "-n", type=int, help="samples a prompt, which gives pass@k up to this k")
        config = _load(parser.parse_intermixed_args(argv))
        if metrics := run_ppo(config):
            logger.info(printable(score_table(metrics, config.trainer.val_confidence)))


def _load(options: argparse.Namespace) -> Config:
    overrides = list(options.overrides)
    has_model = overrides and ("=" not in overrides[0] or Path(overrides[0]).expanduser().exists())
    model = overrides.pop(0) if has_model else None
    if options.samples is not None:
        overrides.append(f"{_SAMPLING}.n={options.samples}")
    typed = {Dialect().canonical(each.key_or_group): each.value() for each in map(parse_override, overrides)}
    of_run, own = _settings_for(_latest_model(model), typed.get(f"{_MODEL}.path")) if model else ({}, {})
    if "data.val_files" in typed:
        of_run.pop("data.val_max_samples", None)
    # These go over a named config too, since that may set the model and the run directory for training.
    own |= {"trainer.val_only": True}
    first = [f"{key}={as_override(value)}" for key, value in own.items() if key not in typed]
    defaults = of_run | {"trainer.val_confidence": 0.95}
    config = load_config([*first, *overrides], options.config_name, options.config_path, defaults)
    rollout, sampling = config.actor_rollout_ref.rollout, config.actor_rollout_ref.rollout.val_kwargs
    # Several greedy samples would be one sample, so they are drawn as in training unless the command says how.
    if (sampling.n > 1 or f"{_SAMPLING}.temperature" in typed) and f"{_SAMPLING}.do_sample" not in typed:
        sampling.do_sample = True
    if sampling.do_sample and not sampling.temperature and f"{_SAMPLING}.temperature" not in typed:
        sampling.temperature = rollout.temperature
    return config


def _latest_model(name: str) -> Path:
    """Return a run directory's most trained model, and any other path as it is."""
    path = Path(name).expanduser()
    if not (path / "config.yaml").is_file() or (path / "config.json").is_file():
        return path
    latest, final = latest_in(path), path / "final"
    if latest is None and not final.is_dir():
        raise ConfigError(f"The run in {name} has no checkpoint and no final/ to score.")
    if latest is None or not (final.is_dir() and latest.is_dir()):
        return latest or final
    went_on = max(MetricsFile(path).steps, default=0) > read_state(latest, "score").step
    return final if went_on and final.stat().st_mtime >= latest.stat().st_mtime else latest


def _settings_for(path: Path, other_model: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the settings of the run that the model is from, and then those that choose it and its results' folder.

    `other_model` is scored in its place, under the same settings.
    """
    run = path.resolve().parent if path.is_dir() and (path.resolve().parent / "config.yaml").is_file() else None
    is_checkpoint = (path / STATE_FILE).is_file() and not other_model
    of_run = _settings_of_run(run / "config.yaml", is_checkpoint) if run else {}
    name = re.sub(r"[^\w.-]+", "-", "/".join(Path(str(other_model or path)).parts[-2:])).strip("-.")
    folder = run / "eval" / (name if other_model else path.resolve().name) if run else Path("evaluations", name)
    own = {"trainer.default_local_dir": str(folder)}
    if is_checkpoint:
        return of_run, own | {"trainer.resume_mode": "resume_path", "trainer.resume_from_path": str(path)}
    return of_run, own | {"trainer.resume_mode": "disable", f"{_MODEL}.path": str(path)}


def _settings_of_run(file: Path, is_checkpoint: bool) -> dict[str, Any]:
    try:
        tree = yaml.safe_load(file.read_bytes())
    except yaml.YAMLError as error:
        raise ConfigError(f"Cannot read the run's settings in {file}: {error}") from None
    if not isinstance(tree, dict) or "actor_rollout_ref" not in tree:  # Some other program's file.
        return {}
    is_sft = "max_length" in tree.get("data", {})
    # An exported model has the adapter and the changes to its config in it already.
    left_out = (*POOL_KEYS, *(() if is_checkpoint else (*_OF_THE_ADAPTER, "override_config")))
    settings = {}
    for key, default in Dialect().defaults.items():
        is_wanted = any(is_under(key, prefix) for prefix in (_MODEL, "plugins", *(() if is_sft else _OF_THE_TASK)))
        is_left_out = key.rpartition(".")[2] in left_out or any(is_under(key, each) for each in _ONLY_FOR_TRAINING)
        if is_wanted and not is_left_out and (value := _lookup(tree, key, default)) != default:
            settings[key] = value
    logger.info(f"Using the settings in {file}. Secrets are not kept there, so give any again.")
    return settings


def _lookup(tree: Any, key: str, default: Any) -> Any:
    for part in key.split("."):
        if not isinstance(tree, dict) or part not in tree:  # The run is from before there was this key.
            return default
        tree = tree[part]
    return tree


def score_table(metrics: Mapping[str, float], confidence: float | None) -> str:
    """Return the headline figures as lines of text, each with its interval."""
    core = {name.removeprefix("val-core/"): value for name, value in metrics.items() if name.startswith("val-core/")}
    rows = [("Metric", "Value", f"{confidence * 100:g}% interval" if confidence else "")]
    for name, value in core.items():
        low, high = (metrics.get(f"val-aux/{name}/ci_{side}") for side in ("low", "high"))
        if not name.endswith("/std"):
            rows.append((name, f"{value:.3f}", "" if low is None else f"{low:.3f} to {high:.3f}"))
    width = max(len(row[0]) for row in rows)
    return "\n" + "\n".join(f"{name:<{width}}  {value:>7}  {bounds}".rstrip() for name, value, bounds in rows)


if __name__ == "__main__":
    main()
