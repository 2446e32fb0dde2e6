"""The parts that a configuration chooses by name.

The built-in names are listed here, so that a misspelt one is refused before torch is imported.
"""

from collections.abc import Callable
from enum import Enum
from importlib.metadata import entry_points
from typing import Any, TypeVar

from hpo.errors import ConfigError, did_you_mean

Part = TypeVar("Part")


class Registry:
    """Parts of one kind: those registered in this process, and those that installed packages announce."""

    def __init__(self, kind: str, entry_point_group: str, built_in: tuple[str, ...]) -> None:
        self.kind = kind
        self.entry_point_group = entry_point_group
        self.built_in = built_in
        self.parts: dict[str, Any] = {}

    def register(self, name: str | Enum) -> Callable[[Part], Part]:
        key = _plain(name)

        def decorate(part: Part) -> Part:
            if self.parts.setdefault(key, part) is not part:
                raise ConfigError(f"The {self.kind} {key!r} is already registered as {self.parts[key]!r}")
            return part

        return decorate

    def get(self, name: str | Enum) -> Any:
        key = _plain(name)
        if key not in self.parts:
            for announced in entry_points(group=self.entry_point_group, name=key):
                self.register(key)(announced.load())
        if key not in self.parts:
            raise ConfigError(self.describe_unknown(key))
        return self.parts[key]

    def names(self) -> list[str]:
        return sorted({*self.built_in, *self.parts, *entry_points(group=self.entry_point_group).names})

    def describe_unknown(self, name: str) -> str:
        names = self.names()
        return (
            f"There is no {self.kind} called {name!r}.{did_you_mean(name, names)} "
            f"Known: {', '.join(names)}. To add your own, name its file in plugins=[...]."
        )


def _plain(name: str | Enum) -> str:
    return name.value if isinstance(name, Enum) else name


ADVANTAGE_ESTIMATORS = Registry(
    "advantage estimator",
    "hpo.adv_estimators",
    (
        "gae",
        "gpg",
        "grpo",
        "grpo_passk",
        "opo",
        "reinforce_plus_plus",
        "reinforce_plus_plus_baseline",
        "reinforce_baseline",
        "remax",
        "rloo",
    ),
)
POLICY_LOSSES = Registry(
    "policy loss", "hpo.policy_losses", ("cispo", "clip_cov", "geo_mean", "gpg", "gspo", "kl_cov", "sapo", "vanilla")
)
REWARD_MANAGERS = Registry("reward manager", "hpo.reward_managers", ("batch", "naive", "prime"))
ENGINES = Registry("engine", "hpo.engines", ("sglang", "torch", "vllm"))
AGENTS = Registry("agent", "hpo.agents", ("single_turn_agent", "tool_agent"))

LOSS_AGGREGATIONS = ("token-mean", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm")
KL_ESTIMATORS = ("kl", "k1", "abs", "mse", "k2", "k2_capped", "low_var_kl", "k3")
