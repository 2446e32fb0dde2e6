"""How one command spells its keys."""

from functools import cached_property
from typing import Any, get_args, get_type_hints

from hpo.config import verl_aliases
from hpo.config.keys import value_at, walk
from hpo.config.schema import Config

BASE_CONFIG = "ppo_trainer"


class Dialect:
    """The keys of an RL job. Another command's subclass has its own schema, and may have its own names for keys."""

    schema: type[Config] = Config
    base_names: tuple[str, ...] = (BASE_CONFIG,)  # The configs that hold the schema's defaults.
    backends: tuple[tuple[str, str], ...] = ()  # Each of verl's config groups, and its choice that hpo stands for.

    @cached_property
    def defaults(self) -> dict[str, Any]:
        return {name: value for name, value, _ in walk(self.schema())}

    def takes_null(self, name: str) -> bool:
        """Return whether a key of the schema may be null. For a list or a dictionary, that is an empty one."""
        group, _, leaf = name.rpartition(".")
        kind = get_type_hints(type(value_at(self.schema(), group)) if group else self.schema)[leaf]
        return kind is Any or type(None) in get_args(kind) or isinstance(self.defaults[name], list | dict)

    def canonical(self, name: str) -> str:
        """Return the schema's name for a key as a user may type it."""
        return verl_aliases.canonical(name)

    def respelt(self, text: str) -> str:
        """Return a message with the keys in it as this command's users type them."""
        return text

    def takes(self, name: str) -> bool:
        """Return whether a key of the schema can have an effect in this command."""
        return True

    def adjusted(self, values: dict[str, Any]) -> dict[str, Any]:
        """Return the values, by canonical name, with any that the schema has no type for said in its own terms."""
        return values
