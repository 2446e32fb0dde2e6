"""`hpo.train`, for a script or a notebook."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from hpo.config.dialect import BASE_CONFIG
from hpo.config.keys import leaves
from hpo.config.loading import as_override, load_config
from hpo.errors import ConfigError
from hpo.plugins import memory
from hpo.trainer.main_ppo import run_ppo

Overrides = Mapping[str, Any] | Sequence[str] | str


def train(
    *overrides: Overrides,
    train_rows: Iterable[Mapping[str, Any]] | None = None,
    val_rows: Iterable[Mapping[str, Any]] | None = None,
    reward: Callable[..., Any] | None = None,
    config_name: str = BASE_CONFIG,
    config_path: str | Path | None = None,
) -> dict[str, float]:
    """Train with reinforcement learning, and return the last step's metrics.

    Each of `overrides` is a `key=value` text, a list of them, or a dictionary of values by dotted or nested keys. Rows
    are dictionaries, as in a list, a `datasets.Dataset` or a pandas `DataFrame`. `reward` is a reward function.
    """
    held: dict[str, Any] = {}
    texts = [text for each in overrides for text in _as_texts(each)]
    for split, rows in (("train", train_rows), ("val", val_rows)):
        if rows is not None:
            held[name := f"{memory.PREFIX}{split}_rows"] = _as_rows(rows, f"{split}_rows")
            texts += _as_texts({f"data.{split}_files": name})
    if reward is not None:
        if not callable(reward):
            raise ConfigError("reward must be a function. For one in a file, set custom_reward_function.path.")
        held[name := f"{memory.PREFIX}reward"] = reward
        function = {"path": name, "name": getattr(reward, "__name__", type(reward).__name__)}
        texts += _as_texts({"custom_reward_function": function})
    with memory.holding(held):
        return run_ppo(load_config(texts, config_name, config_path))


def _as_rows(rows: Any, argument: str) -> list[Any]:
    if isinstance(rows, str | Path | Mapping):
        raise ConfigError(f"{argument} takes a list of rows. For files, set data.{argument.replace('rows', 'files')}.")
    if hasattr(rows, "itertuples"):  # A DataFrame, whose empty cells are NaN.
        return rows.astype(object).where(rows.notna(), None).to_dict("records")
    return list(rows)


def _as_texts(overrides: Overrides) -> list[str]:
    if isinstance(overrides, Mapping):
        return [f"{name}={as_override(value)}" for name, value in leaves(overrides)]
    return [overrides] if isinstance(overrides, str) else list(overrides)
