"""What RAGEN calls an environment: a seeded game that takes one action at a time."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

from hpo.registry import Registry

GAMES = Registry("RAGEN environment", "hpo.ragen_games", ())
register_game = GAMES.register


@dataclass(frozen=True)
class Outcome:
    reward: float = 0.0
    done: bool = False
    success: bool = False
    effective: bool = True  # Whether the action changed anything.
    valid: bool = True  # For a game of free-form actions: whether it understood this one.
    metrics: dict[str, float] = field(default_factory=dict)


class Game(ABC):
    """Built for each episode, with its tag's `env_config` as keywords.

    The constructor only checks them, since a dry run calls it too. All randomness comes from `reset`'s seed.
    """

    # The names that `step` takes, known after `reset`. None passes on whatever the model wrote.
    actions: Sequence[str] | None = None

    def prepare(self) -> None:  # noqa: B027
        """Called on one instance of each tag at start-up: the place to load data that all episodes share."""

    @abstractmethod
    def reset(self, seed: int, validation: bool = False) -> None: ...

    @abstractmethod
    def step(self, action: str) -> Outcome: ...

    @abstractmethod
    def render(self) -> str:
        """The state, as the model reads it."""

    def legend(self) -> str:
        """What the first message says of the symbols in `render`."""
        return ""
