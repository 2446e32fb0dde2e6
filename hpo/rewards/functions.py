"""A user's reward function, as reward managers are given it."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import cloudpickle

from hpo.errors import ConfigError, RewardError, shortened
from hpo.plugins import import_object, import_plugins, memory

_LONGEST_REASON = 12_000  # Characters.


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # Identifies the sample. It seeds the random numbers, so the result does not depend on which process takes the call.
    key: str
    is_batch: bool = False  # If True, the call returns a result for each of several samples.


class NoVerdictWarning(UserWarning):
    """Warns that a scorer gave up and returned 0. A reward process raises it as an error, which fails the sample."""


@dataclass(frozen=True)
class Failure:
    """A failed call's result, so that an error is never mistaken for a score."""

    reason: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "reason", shortened(str(self.reason), _LONGEST_REASON))


class HeldFunction:
    """A function that no file defines, such as a notebook's. Another process gets a copy, with the globals it uses."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return _unpickled_function, (cloudpickle.dumps(self.function),)


def _unpickled_function(pickled: bytes) -> HeldFunction:
    return HeldFunction(cloudpickle.loads(pickled))


def held_function(location: str) -> HeldFunction | None:
    return HeldFunction(memory.held(location)) if location.startswith(memory.PREFIX) else None


@dataclass(frozen=True)
class FunctionSource:
    """The location and arguments of a reward function, from which any process can load it."""

    location: str = "hpo.rewards.scorers"
    name: str = "default_compute_score"
    kwargs: dict[str, Any] = field(default_factory=dict)
    plugins: tuple[str, ...] = ()
    seed: int = 0
    held: HeldFunction | None = None

    def load(self) -> "partial[Any]":
        import_plugins(self.plugins)
        function = self.held.function if self.held else import_object(self.location, self.name)
        if not callable(function):
            raise ConfigError(f"{self.name} in {self.location} is not a function.")
        return partial(function, **self.kwargs)

    def timed_out(self, seconds: float) -> Failure:
        return Failure(f"{self.name} in {self.location} timed out after {seconds:g} s (reward_model.timeout).")


class RewardFunction(ABC):
    """A wrapper that is called like the reward function, from any thread, and ends each call within its time limit."""

    def __init__(self, source: FunctionSource, timeout: float) -> None:
        self.source = source
        self.timeout = timeout

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        (result,) = _redacted(self._run([Call(args, kwargs, str(random.random()))], self.timeout))
        if isinstance(result, Failure):
            raise RewardError(result.reason)
        return result

    def map(
        self, calls: Sequence[dict[str, Any] | tuple[Any, ...]], keys: Sequence[str] = (), samples_per_call: int = 1
    ) -> list[Any]:
        """Run keyword or positional calls concurrently. A call that raises or times out gives a `Failure`."""
        keyed = zip(calls, keys or [str(random.random()) for _ in calls], strict=True)
        made = [Call(each, {}, key) if isinstance(each, tuple) else Call((), each, key) for each, key in keyed]
        made = [call._replace(is_batch=samples_per_call > 1) for call in made]
        return _redacted(self._run(made, self.timeout * samples_per_call))

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        # If a manager pickles this wrapper for its own process pool, the workers get the bare function.
        return FunctionSource.load, (self.source,)

    @abstractmethod
    def _run(self, calls: Sequence[Call], seconds: float) -> list[Any]: ...

    @abstractmethod
    def close(self) -> None: ...


def _redacted(results: list[Any]) -> list[Any]:
    """Mask secrets in failures, which are printed and reported. An HTTP client's error quotes the whole URL."""
    from hpo.config.redaction import redact_message  # Imported late, so reward processes start without Hydra.

    return [Failure(redact_message(each.reason)) if isinstance(each, Failure) else each for each in results]
