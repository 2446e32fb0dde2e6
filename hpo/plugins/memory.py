"""Objects of the calling program, such as a notebook's rows, under names that a configuration can hold."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from hpo.errors import ConfigError

PREFIX = "memory:"
_HELD: dict[str, Any] = {}


@contextmanager
def holding(objects: Mapping[str, Any]) -> Iterator[None]:
    """Keep each object under its name, which starts with `PREFIX`, until the block ends."""
    _HELD.update(objects)
    try:
        yield
    finally:
        for name in objects:
            _HELD.pop(name, None)


def held(name: str) -> Any:
    if name not in _HELD:
        raise ConfigError(
            f"{name} stands for an argument of hpo.train, and is not here. Pass it again, or name a file."
        )
    return _HELD[name]
