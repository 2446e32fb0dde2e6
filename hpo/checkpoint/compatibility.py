"""Checking that a checkpoint belongs to the run that is configured now.

A checkpoint that cannot work is always refused. One that seems to come from another experiment in the same directory
is refused unless the user has named it explicitly.
"""

import ast
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from hpo.checkpoint.checkpoints import TrainerState
from hpo.config.keys import is_under, leaves
from hpo.config.saving import value_without_secrets, without_secrets
from hpo.config.schema import Config
from hpo.errors import CheckpointError
from hpo.models.weight_fingerprint import fingerprints_differ
from hpo.plan.roles import role_spec

# With another seed or order, the saved data position would repeat some prompts and skip others.
_IDENTITY = ("algorithm.adv_estimator", "data.seed", "data.shuffle", "trainer.seed")
_OF_ONE_START = ("trainer.resume_mode", "trainer.resume_from_path")
# The key prefixes that can change a validation's result, and then the keys under them that cannot.
_SHAPE_VALIDATION = (
    *("data", "actor_rollout_ref.model", "actor_rollout_ref.rollout", "reward_model", "custom_reward_function"),
    *("plugins", "trainer.seed"),
)
_ONLY_TRAINING = (
    *(f"data.{name}" for name in ("train_files", "train_batch_size", "train_max_samples", "val_batch_size")),
    *(f"actor_rollout_ref.rollout.{name}" for name in ("n", "temperature", "top_p", "top_k")),
)
_WAYS_OUT = (
    "For a new run, set another trainer.experiment_name or trainer.default_local_dir. "
    "To go on from it anyway, set trainer.resume_mode=resume_path and trainer.resume_from_path."
)


def settings_of(config: Config) -> dict[str, str]:
    return {key: str(value) for key, value in leaves(without_secrets(config)) if key not in _OF_ONE_START}


def check_settings(folder: Path, state: TrainerState, config: Config) -> list[str]:
    """Return the settings that changed since the checkpoint. Raise if they rule out resuming automatically."""
    now, then = settings_of(config), _saved_settings(state)
    # SFT has keys that RL lacks. A checkpoint without any settings is from before there was SFT.
    if config.trainer.resume_mode == "auto" and ("data.max_length" in then) != (config.kind == "sft"):
        raise CheckpointError(f"{folder} is of {'an RL' if config.kind == 'sft' else 'an SFT'} run. {_WAYS_OUT}")
    changes = {key: f"{key} ({then[key]} → {now[key]})" for key in now if then.get(key, now[key]) != now[key]}
    if config.trainer.resume_mode == "auto" and (refused := [changes[key] for key in _IDENTITY if key in changes]):
        raise CheckpointError(f"{folder} is of a run with another {' and '.join(refused)}. {_WAYS_OUT}")
    return list(changes.values())


def validation_changes(state: TrainerState, config: Config, has_curve: bool) -> list[str]:
    """Return the config keys that make this validation differ from the validations of the checkpoint's run."""
    now, then = settings_of(config), _saved_settings(state)
    if not has_curve and then.get("data.val_files") == "[]":  # No earlier validation exists to compare with.
        then = then | {"data.val_files": now["data.val_files"]}
    # A key that did not exist when the checkpoint was written counts as having its default value.
    then = settings_of(type(config)()) | then
    return [
        name
        for name in sorted({*now, *then})
        if now.get(name) != then.get(name)
        and name not in _ONLY_TRAINING
        and any(is_under(name, prefix) for prefix in _SHAPE_VALIDATION)
    ]


def _saved_settings(state: TrainerState) -> dict[str, str]:
    return {key: _redacted(key, text) for key, text in state.settings.items()}


def _redacted(key: str, text: str) -> str:
    """Return a saved setting as it would be saved now. An earlier version may have left a secret in it."""
    if text.startswith(("[", "(")):
        with suppress(SyntaxError, TypeError, ValueError):  # The text only looks like the start of a list.
            if repr(items := ast.literal_eval(text)) == text:
                return str(value_without_secrets(key, items))
    return value_without_secrets(key, text)


def check_origin(folder: Path, state: TrainerState, config: Config, role: str, origin: Mapping[str, int]) -> None:
    if not fingerprints_differ(state.origins.get(role, {}), origin):
        return
    model = role_spec(role).trained_model(config)
    problem = f"The {role} in {folder} started from another model than the configured one"
    if model and model.uses_lora:
        raise CheckpointError(f"{problem}, and its adapter fits only that one.")
    if config.trainer.resume_mode == "auto":
        raise CheckpointError(f"{problem}. {_WAYS_OUT}")
