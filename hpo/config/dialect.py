"""How one command spells its keys."""

from functools import cached_property
from typing import Any

from hpo.config import verl_aliases
from hpo.config.keys import walk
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
