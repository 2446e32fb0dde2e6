"""How the schema declares a key, and how the rest of the package walks it.

A key is one of three kinds: it has its effect (`key`), it is a hint for hardware that is not in use (`hint`), or it
is accepted only while it is switched off (`off`).
"""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from functools import reduce
from typing import TYPE_CHECKING, Any


@dataclass(frozen=True)
class KeyInfo:
    default: Any
    meaning: str
    choices: tuple[Any, ...] = ()
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    is_hint: bool = False
    is_off: bool = False


class Section:
    """A group of keys. Plug-ins written for verl read them as attributes, by subscript or with `get`."""

    def get(self, name: str, default: Any = None) -> Any:
        return getattr(self, name, default)

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(name)
        return getattr(self, name)

    def __contains__(self, name: str) -> bool:
        return hasattr(self, name)


class OpenSection(Section):
    """A section with a dictionary for a plug-in's own keys, which the plug-in reads as it does the others."""

    plugin_keys_in = ""  # The name of that dictionary.

    if not TYPE_CHECKING:  # A type checker should go on finding misspelt keys.

        def __getattr__(self, name: str) -> Any:
            if name not in (own := vars(self).get(self.plugin_keys_in, {})):
                raise AttributeError(f"{type(self).__name__} has no key {name!r}")
            return own[name]


def key(default: Any, meaning: str, **limits: Any) -> Any:
    metadata = {"info": KeyInfo(default, meaning, **limits)}
    if isinstance(default, list | dict):
        return field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)
    return field(default=default, metadata=metadata)


def hint(default: Any, why_unused: str, **limits: Any) -> Any:
    return key(default, why_unused, is_hint=True, **limits)


def off(default: Any, why_refused: str) -> Any:
    return key(default, why_refused, is_off=True)


def section(cls: Any, **defaults: Any) -> Any:
    return field(default_factory=lambda: cls(**defaults))


def walk(node: Any, prefix: str = "") -> Iterator[tuple[str, Any, KeyInfo]]:
    """Yield the dotted name, value and declaration of every key under `node`."""
    for entry in fields(node):
        value = getattr(node, entry.name)
        if isinstance(value, Section):
            yield from walk(value, f"{prefix}{entry.name}.")
        else:
            yield prefix + entry.name, value, entry.metadata["info"]


def value_at(config: Any, dotted: str) -> Any:
    return reduce(getattr, dotted.split("."), config)


def is_under(name: str, prefix: str) -> bool:
    return name == prefix or name.startswith(f"{prefix}.")


def leaves(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted name and value of each leaf of nested dictionaries."""
    for name, value in tree.items():
        yield from leaves(value, f"{prefix}{name}.") if isinstance(value, dict) else [(f"{prefix}{name}", value)]
