"""The parts that a configuration chooses by name.

The built-in names are known without importing torch, so that a misspelt one is refused early.
"""

import inspect
from collections.abc import Callable, Collection, Mapping
from enum import Enum
from importlib.metadata import entry_points
from types import CodeType
from typing import Any, Generic, NamedTuple, TypeVar
from weakref import WeakSet

from hpo.errors import ConfigError, did_you_mean
from hpo.traits import BUILT_IN_ESTIMATORS, BUILT_IN_LOSSES, EstimatorTraits, LossTraits

Part = TypeVar("Part")
Traits = TypeVar("Traits")
_REGISTRIES: "WeakSet[Registry]" = WeakSet()


class _Origin(NamedTuple):
    """The top-level code that registered a part: a module's, or a notebook cell's."""

    module: str | None
    code: CodeType | None

    @classmethod
    def of_caller(cls) -> "_Origin":
        frame = inspect.currentframe()
        while frame is not None and frame.f_code.co_name != "<module>":
            frame = frame.f_back
        return cls(frame.f_globals.get("__name__"), frame.f_code) if frame else cls(None, None)


class Registry:
    """Parts of one kind: those registered in this process, and those that installed packages announce."""

    def __init__(self, kind: str, entry_point_group: str, built_in: tuple[str, ...]) -> None:
        self.kind = kind
        self.entry_point_group = entry_point_group
        self.built_in = built_in
        self.parts: dict[str, Any] = {}
        self._origins: dict[str, _Origin] = {}
        _REGISTRIES.add(self)

    def register(self, name: str | Enum) -> Callable[[Part], Part]:
        """Return a decorator. A name is taken once, but a cell or a module that runs again replaces its own part."""
        key = _plain(name)

        def decorate(part: Part) -> Part:
            if key in self.parts and self.parts[key] is part:
                return part
            origin = _Origin.of_caller()
            if key in self.parts and not self._is_defined_again(key, part, origin):
                raise ConfigError(f"The {self.kind} {key!r} is already registered as {self.parts[key]!r}")
            self.parts[key], self._origins[key] = part, origin
            return part

        return decorate

    def _is_defined_again(self, key: str, part: Any, origin: _Origin) -> bool:
        earlier = self._origins.get(key, origin)
        is_another_run = earlier.module == origin.module and earlier.code is not origin.code
        names = ("__module__", "__qualname__")
        return is_another_run and all(getattr(part, n, None) == getattr(self.parts[key], n, None) for n in names)

    def forget(self, modules: Collection[str]) -> list[str]:
        """Remove the parts that these modules registered, and return the modules that had any."""
        owners = {key: str(origin.module) for key, origin in self._origins.items() if origin.module in modules}
        for key in owners:
            self.parts.pop(key, None)
            del self._origins[key]
        return list(owners.values())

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


class RegistryWithTraits(Registry, Generic[Traits]):
    """Parts that declare what they need from a run. The built-in ones' traits are known before they are imported."""

    def __init__(
        self,
        kind: str,
        entry_point_group: str,
        built_in: Mapping[str, Traits],
        default: Traits,
        replaceable: Collection[str] = (),
    ) -> None:
        """A plug-in may take a name in `replaceable`, which was free in an earlier release."""
        super().__init__(kind, entry_point_group, tuple(built_in))
        self._traits, self._default, self._replaceable = dict(built_in), default, replaceable

    def register(self, name: str | Enum, traits: Traits | None = None) -> Callable[[Part], Part]:
        add_part, key = super().register(name), _plain(name)
        if traits is not None and not isinstance(traits, type(self._default)):
            raise ConfigError(f"The {self.kind} {key!r} takes {type(self._default).__name__}, not {traits!r:.80}.")

        def decorate(part: Part) -> Part:
            if key in self._replaceable:
                is_ours = getattr(part, "__module__", "").startswith("hpo.algorithms")
                if is_ours and key not in self.built_in:
                    return part
                if not is_ours and key in self.built_in:
                    self.built_in = tuple(each for each in self.built_in if each != key)
                    self.parts.pop(key, None)
            is_known = self.parts.get(key) is part
            add_part(part)
            if key not in self.built_in and (traits is not None or not is_known):
                self._traits[key] = traits or self._default
            return part

        return decorate

    def is_own(self, name: str) -> bool:
        """Return whether the name stands for a built-in part, and no installed package announces another under it."""
        may_be_taken = name in self._replaceable and name in self.built_in
        return name in self.built_in and not (may_be_taken and entry_points(group=self.entry_point_group, name=name))

    def load(self, name: str) -> None:
        """Import an installed package's part of this name, if there is one, so that its traits are known."""
        if name not in self.built_in:
            self.get(name)
        elif not self.is_own(name):
            for announced in entry_points(group=self.entry_point_group, name=name):
                self.register(name)(announced.load())

    def traits(self, name: str) -> Traits:
        """Return the part's traits, or the defaults while nothing has registered it."""
        is_known = name in self.built_in or name in self.parts
        return self._traits.get(name, self._default) if is_known else self._default


def forget_parts_of(modules: Collection[str]) -> list[str]:
    """Remove from every registry the parts that these modules registered, and return the modules that had any."""
    return sorted({owner for registry in _REGISTRIES for owner in registry.forget(modules)})


def _plain(name: str | Enum) -> str:
    return name.value if isinstance(name, Enum) else name


ADVANTAGE_ESTIMATORS = RegistryWithTraits(
    "advantage estimator",
    "hpo.adv_estimators",
    BUILT_IN_ESTIMATORS,
    EstimatorTraits(),
    ("gdpo", "optimal_token_baseline", "tir_optimal_token_baseline"),
)
POLICY_LOSSES = RegistryWithTraits(
    "policy loss", "hpo.policy_losses", BUILT_IN_LOSSES, LossTraits(), ("dppo_kl", "dppo_tv", "dro")
)
COLUMNS = Registry("column", "hpo.columns", ())
ROLES = Registry("role", "hpo.roles", ())
GROUP_FILTERS = Registry("group filter", "hpo.group_filters", ("filter_groups", "rollout_filter"))
REWARD_MANAGERS = Registry("reward manager", "hpo.reward_managers", ("batch", "naive", "prime"))
ENGINES = Registry("engine", "hpo.engines", ("sglang", "torch", "vllm"))
AGENTS = Registry("agent", "hpo.agents", ("single_turn_agent", "tool_agent", "command_agent"))
SYNTAXES = Registry("tool syntax", "hpo.syntaxes", ())  # Importing hpo.syntax adds the built-in ones.

LOSS_AGGREGATIONS = ("token-mean", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm", "token-sum")
KL_ESTIMATORS = ("kl", "k1", "abs", "mse", "k2", "k2_capped", "low_var_kl", "k3", "kl+", "k1+", "low_var_kl+", "k3+")
