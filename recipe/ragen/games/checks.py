"""Checks of `env_config` values, which come from YAML and so can be of any type."""

import math

from hpo.errors import ConfigError


def require(holds: object, key: str, wanted: str, value: object) -> None:
    if not holds:
        raise ConfigError(f"env_config.{key} must be {wanted}, but is {value!r}")


def require_int(key: str, value: object, least: int) -> None:
    require(type(value) is int and value >= least, key, f"a whole number of at least {least}", value)


def require_number(key: str, value: object) -> None:
    require(_is_number(value), key, "a finite number", value)


def require_probability(key: str, value: float) -> None:
    require(_is_number(value) and 0 <= value <= 1, key, "a number from 0 to 1", value)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)
