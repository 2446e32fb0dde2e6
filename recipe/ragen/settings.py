"""Checking RAGEN's own keys, and building the games that they describe."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from omegaconf import OmegaConf
from omegaconf.errors import ConfigKeyError, OmegaConfBaseException

from hpo.config.keys import Section, walk
from hpo.config.validation import value_problems
from hpo.errors import ConfigError, as_config_error, did_you_mean
from recipe.ragen.games import GAMES, Game
from recipe.ragen.schema import RagenConfig, TagConfig

Typed = TypeVar("Typed", bound=Section)


def read_settings(values: Mapping[str, Any]) -> RagenConfig:
    settings = _typed(RagenConfig, values)
    if problems := list(_combination_problems(settings)):
        raise ConfigError("\n".join(problems))
    return settings


def tags_in_use(settings: RagenConfig) -> dict[str, TagConfig]:
    names = [*settings.es_manager.train.env_configs.tags, *settings.es_manager.val.env_configs.tags]
    return {name: read_tag(settings, name) for name in names}


def read_tag(settings: RagenConfig, name: str) -> TagConfig:
    values = settings.custom_envs[name]
    if not isinstance(values, dict) or not values.get("env_type"):
        raise ConfigError(
            f"custom_envs.{name} needs an env_type.{did_you_mean(name, settings.custom_envs.keys() - {name})}"
        )
    return _typed(TagConfig, values | {"env_config": values.get("env_config") or {}}, f"custom_envs.{name}.")


def new_game(name: str, tag: TagConfig) -> Game:
    game_class = GAMES.get(tag.env_type)
    takes = inspect.signature(game_class).parameters
    if not any(each.kind is each.VAR_KEYWORD for each in takes.values()):
        for unknown in tag.env_config.keys() - takes.keys():
            raise ConfigError(f"Unknown key custom_envs.{name}.env_config.{unknown}.{did_you_mean(unknown, takes)}")
    with as_config_error(f"Building the game of custom_envs.{name}"):
        return game_class(**tag.env_config)


def _typed(schema: type[Typed], values: Mapping[str, Any], prefix: str = "") -> Typed:
    try:
        typed: Any = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(schema), dict(values)))
    except ConfigKeyError as error:
        known = [name for name, _, _ in walk(schema())]
        raise ConfigError(f"Unknown key {prefix}{error.full_key}.{did_you_mean(str(error.full_key), known)}") from None
    except (OmegaConfBaseException, TypeError) as error:
        name = getattr(error, "full_key", None) or "A value"
        raise ConfigError(f"{prefix}{name} has the wrong type: {str(error).splitlines()[0]}") from None
    if problems := value_problems(typed):
        raise ConfigError("\n".join(prefix + problem for problem in problems))
    return typed


def _combination_problems(settings: RagenConfig) -> Iterator[str]:
    for split in ("train", "val"):
        groups, name = settings.es_manager[split], f"es_manager.{split}"
        tags, counts = groups.env_configs.tags, groups.env_configs.n_groups
        if len(tags) != len(counts) or sum(counts) != groups.env_groups:
            yield (
                f"{name}.env_configs.n_groups={counts} needs a number for each of {len(tags)} tags, and they must add "
                f"up to {name}.env_groups={groups.env_groups}."
            )
        for tag in tags:
            if tag not in settings.custom_envs:
                yield f"{name}.env_configs.tags: custom_envs has no {tag}.{did_you_mean(tag, settings.custom_envs)}"
    if not settings.agent_proxy.action_sep:
        yield "agent_proxy.action_sep is empty."
