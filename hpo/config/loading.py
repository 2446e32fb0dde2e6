"""From Hydra's overrides and YAML files to a checked `Config`.

Hydra composes plain dictionaries, and the schema is applied afterwards. That is what lets `+key=value` name an
existing key, and keeps `+typo=1` from getting through.
"""

import ast
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from hpo.config import verl_aliases
from hpo.config.composing import compose_tree, read_presets
from hpo.config.dialect import BASE_CONFIG, Dialect
from hpo.config.keys import is_under, walk
from hpo.config.plugin_keys import home_of
from hpo.config.saving import argument_without_secrets
from hpo.config.schema import Config
from hpo.config.validation import validate
from hpo.errors import ConfigError, did_you_mean

_PRESETS = Path(__file__).with_name("presets")
_RL = Dialect()
_FILE_LISTS = ("data.train_files", "data.val_files", "plugins", "actor_rollout_ref.rollout.multi_turn.tools")
# Nothing is lost if one of these is empty, and scripts leave them so.
_MAY_BE_EMPTY = {"data.image_key", "trainer.resume_from_path"} | {
    name for name, _, info in walk(Config()) if info.is_hint or info.is_off
}
# A command line is taken as it is typed, unless it is already one quoted string.
_COMMAND = re.compile(
    r"""(\+*actor_rollout_ref\.rollout\.agent\.command=)(?!(?:null|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')$)(.+)""",
    re.DOTALL,
)
# Hydra would read 0.5_5 as the number 0.55, and a,b as a sweep.
_TAKEN_AS_TEXT = re.compile(r"(\+*algorithm\.rollout_correction\.rollout_(?:is_threshold|rs|rs_threshold))=([\w.,+-]+)")


def load_config(
    overrides: Sequence[str] = (),
    config_name: str = BASE_CONFIG,
    config_path: str | Path | None = None,
    defaults: Mapping[str, Any] | None = None,
    dialect: Dialect = _RL,
) -> Config:
    """Compose `config_name`, a preset or a YAML file in `config_path`, with `key=value` overrides, and check it.

    `defaults`, by dotted key, are a recipe's. They change `ppo_trainer`, and so whatever extends it.
    """
    rewritten, overridden = _rewrite(overrides, dialect)
    base = OmegaConf.create(asdict(dialect.schema()))
    for name, value in (defaults or {}).items():
        OmegaConf.update(base, name, value)
    presets = dict.fromkeys(dialect.base_names, base) | (
        read_presets(_PRESETS) if BASE_CONFIG in dialect.base_names else {}
    )
    composed = compose_tree(rewritten, config_name, config_path, presets)
    config = _apply_schema(dialect.adjusted(_canonical_values(composed, overridden, dialect)), dialect)
    validate(config)
    return config


def parse_override(text: str) -> Override:
    if (found := _TAKEN_AS_TEXT.fullmatch(text)) and found[2] != "null":
        text = f"{found[1]}='{found[2]}'"
    elif found := _COMMAND.fullmatch(text):
        text = found[1] + QuotedString(found[2], Quote.single).with_quotes()
    try:
        return OverridesParser.create().parse_override(text)
    except HydraException as error:
        reason, shown = str(error).splitlines()[0], argument_without_secrets(text)
        raise ConfigError(f"Cannot read {shown!r} as key=value: {reason}. Quote special characters.") from None


def as_override(value: Any) -> str:
    """Return the value in the grammar of Hydra's overrides."""
    if isinstance(value, str | Path):
        return QuotedString(str(value), Quote.single).with_quotes()
    if isinstance(value, Mapping):
        return f"{{{','.join(f'{name}:{as_override(each)}' for name, each in value.items())}}}"
    if isinstance(value, list | tuple | range):
        return f"[{','.join(map(as_override, value))}]"
    return "null" if value is None else str(value)


def _rewrite(overrides: Sequence[str], dialect: Dialect) -> tuple[list[str], set[str]]:
    """Return each override as Hydra's `++canonical.name=value`, and the names that the command line set."""
    rewritten, given = [], dict[str, tuple[str, Any]]()
    for text in overrides:
        override = parse_override(text)
        text = str(override.input_line)
        spelt, name = override.key_or_group, dialect.canonical(override.key_or_group)
        if (backend := dict(dialect.backends).get(spelt)) and isinstance(override.value(), str):
            if override.value() != backend:
                raise ConfigError(f"{text} is not supported: hpo trains with FSDP2, which is {spelt}={backend}.")
            continue
        if override.is_sweep_override():
            raise ConfigError(f"{spelt} has several values. Write a list as [a,b], quote the text, or add --multirun.")
        if override.is_delete():
            rewritten.append(text.replace(spelt, name, 1))
            continue
        if spelt != name and override.value() is None and name in dialect.defaults and not dialect.takes_null(name):
            continue  # In verl, null marks a spelling that is not in use.
        earlier_spelling, earlier_value = given.get(name, (spelt, None))
        if earlier_spelling != spelt and earlier_value != override.value():
            raise ConfigError(f"{earlier_spelling} and {spelt} are one key, and were given different values.")
        given[name] = spelt, override.value()
        rewritten.append(f"{'' if is_under(name, 'hydra') else '++'}{name}={text.partition('=')[2]}")
    return rewritten, set(given)


def _leaves(tree: dict[str, Any], dialect: Dialect, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for part, value in tree.items():
        name = f"{prefix}{part}"
        if isinstance(value, dict) and dialect.canonical(name) not in dialect.defaults:
            yield from _leaves(value, dialect, f"{name}.")
        elif isinstance(value, dict) and (aliased := [key for key in value if f"{name}.{key}" in verl_aliases.ALIASES]):
            yield name, {key: item for key, item in value.items() if key not in aliased}
            yield from _leaves({key: value[key] for key in aliased}, dialect, f"{name}.")
        else:
            yield name, value


def _canonical_values(tree: dict[str, Any], overridden: set[str], dialect: Dialect) -> dict[str, Any]:
    """Return the values by canonical name. A YAML file's alias beats the default, and the command line beats both."""
    leaves, defaults = dict(_leaves(tree, dialect)), dialect.defaults
    values = {name: value for name, value in leaves.items() if name in defaults}
    others, aliases = {}, sorted(leaves.keys() - values.keys())
    # verl's files leave null the spellings that are not in use, among which are the keys under reward_model.
    for name in [name for name, value in values.items() if value is None and is_under(name, "reward_model")]:
        if name not in overridden and not dialect.takes_null(name):
            del values[name]
    for spelt in aliases:
        name, value = dialect.canonical(spelt), leaves[spelt]
        if name not in defaults:
            others[name] = value
        elif isinstance(defaults[name], dict) and isinstance(value, dict):
            values[name] = value | (values.get(name) or {})
        elif value is None and (values.get(name, defaults[name]) != defaults[name] or not dialect.takes_null(name)):
            continue
        elif name not in overridden:
            values[name] = value
    values = {name: verl_aliases.canonical_value(name, value) for name, value in values.items()}
    _place_others(others, values, dialect)
    return values


def _place_others(others: dict[str, Any], values: dict[str, Any], dialect: Dialect) -> None:
    """Add to `values` the keys that the schema lacks, if they are a plug-in's or do nothing. Raise for the rest."""
    problems = []
    for name, value in others.items():
        if name in verl_aliases.OPTIONAL_GROUPS and not value:
            continue
        if value is True and name in verl_aliases.SWITCHES:
            values[verl_aliases.SWITCHES[name]] = True
        elif refusal := verl_aliases.refusal(name):
            problems += [] if value in refusal.harmless else [f"{name} is not supported: {refusal.reason}."]
        elif verl_aliases.why_unused(name):
            values["unused_keys"] = [*(values.get("unused_keys") or ()), name]
        elif home := home_of(name, values, dialect.defaults):
            values[home] = (values.get(home) or {}) | {name.rpartition(".")[2]: value}
        else:
            problems.append(_describe_unknown(name, dialect))
    if problems:
        raise ConfigError("\n".join(sorted(problems)))


def _describe_unknown(name: str, dialect: Dialect) -> str:
    name, keys = dialect.respelt(name), [*map(dialect.respelt, filter(dialect.takes, dialect.defaults))]
    if inside := [known for known in keys if is_under(known, name)]:
        return f"{name} is a group of keys, such as {inside[0]}, and takes no value of its own."
    # A right name in the wrong place is nearer than a similar name anywhere.
    same_ending = [known for known in keys if known.endswith(f".{name.rpartition('.')[2]}")]
    hint = did_you_mean(name, same_ending) or (f" Did you mean {same_ending[0]}?" if same_ending else "")
    return f"Unknown key {name}.{hint or did_you_mean(name, keys)}"


def _apply_schema(values: dict[str, Any], dialect: Dialect) -> Config:
    typed = OmegaConf.structured(dialect.schema)
    for name, value in values.items():
        default = dialect.defaults[name]
        if type(value) is type(default) and value == default:
            continue
        _refuse_empty(name, value, default)
        if isinstance(default, list):
            value = _as_list(name, value)
        elif isinstance(default, dict) and value is None:
            value = {}
        try:
            OmegaConf.update(typed, name, value, merge=False)
        except (OmegaConfBaseException, ValueError) as error:
            raise ConfigError(f"{name}={value!r} has the wrong type: {str(error).splitlines()[0]}") from None
    config: Any = OmegaConf.to_object(typed)
    return config


def _refuse_empty(name: str, value: Any, default: Any) -> None:
    """Refuse the empty text of an unset shell variable, which would mean the current folder or turn a part off."""
    if name in _MAY_BE_EMPTY:
        return
    if isinstance(default, list):
        if default and value in (None, ""):
            raise ConfigError(f"{name} is empty. Give it a value, or write [] for a list of none.")
    elif value == "":
        raise ConfigError(f"{name} is empty. Give it a value, or leave it out.")


def _as_list(name: str, value: Any) -> list[Any]:
    """Return the value as a list. It may be one item, or a list that a shell's quoting left as text."""
    if name in _FILE_LISTS and isinstance(value, str) and value.startswith("[") and value.endswith("]"):
        try:
            value = ast.literal_eval(value)
        except (SyntaxError, ValueError):
            value = [part.strip() for part in value[1:-1].split(",")]
    items = [] if value in (None, "") else value if isinstance(value, list) else [value]
    if any(isinstance(item, list | dict) for item in items):
        raise ConfigError(f"{name} takes one value or a flat list, not {value!r}")
    if name == "trainer.logger":
        return list(dict.fromkeys(part.strip() for item in items for part in str(item).split(",")))
    return items
