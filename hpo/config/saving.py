"""The configuration and the command line as they are written to the run directory and sent to trackers."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from itertools import pairwise
from typing import Any

from hpo.config.distillation_schema import TEACHERS_KEY
from hpo.config.generation_schema import GenerationConfig
from hpo.config.keys import walk
from hpo.config.redaction import MASK, as_typed, is_secret, redact, redact_text
from hpo.config.schema import Config
from hpo.config.sft_schema import SFTConfig

_KEYS = {name for schema in (SFTConfig, GenerationConfig) for name, _, _ in walk(schema())}
_GROUPS = {name[: dot.start()] for name in _KEYS for dot in re.finditer(r"\.", name)}


def without_secrets(config: Config) -> dict[str, Any]:
    return tree_without_secrets(asdict(config))


def tree_without_secrets(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Redact a configuration given as nested dictionaries. The schema's own keys stay, even if named like secrets."""
    kept: dict[str, Any] = {}
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if key in _GROUPS and isinstance(value, dict):
            kept[name] = tree_without_secrets(value, f"{key}.")
        elif key in _KEYS:
            kept[name] = value_without_secrets(key, value)
        else:
            kept |= redact({name: value})
    return kept


def value_without_secrets(key: str, value: Any) -> Any:
    """Redact the value of a dotted key. Lists in the schema are never name-value pairs, so each item is taken alone."""
    if key == TEACHERS_KEY and isinstance(value, dict):
        return {name: _teacher_without_secrets(entry) for name, entry in value.items()}
    return [*map(redact, value)] if key in _KEYS and isinstance(value, list) else redact(value)


def _teacher_without_secrets(entry: Any) -> Any:
    """A teacher's `key` is a value of the data, and no secret."""
    has_key = isinstance(entry, dict) and "key" in entry
    return redact(entry) | {"key": redact(entry["key"])} if has_key else redact(entry)


def argument_without_secrets(argument: str) -> str:
    """Redact one `key=value` of the command line, whose value may be a dictionary with keys of its own."""
    if not (found := re.fullmatch(r"([+~]*)([\w.-]+)=(.*)", argument, re.DOTALL)):
        return redact_text(argument)
    sign, key, value = found.groups()
    is_known = key in _KEYS or re.fullmatch(rf"{TEACHERS_KEY}\.[\w-]+\.key", key)
    is_hidden = not is_known and any(is_secret(part, as_typed(value)) for part in key.split("."))
    return f"{sign}{key}={MASK if is_hidden else redact_text(value)}"


def arguments_without_secrets(arguments: Sequence[str]) -> list[str]:
    """Redact a whole command line, in which a secret may also follow its flag."""
    return [
        MASK if re.fullmatch(r"-[\w-]+", before) and is_secret(before) else argument_without_secrets(argument)
        for before, argument in pairwise(["", *arguments])
    ]
