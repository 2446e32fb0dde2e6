"""`@register` marks the worker methods that a group exposes, and says how their arguments are dealt out."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, TypeVar

Method = TypeVar("Method", bound=Callable[..., Any])
_ATTRIBUTE = "__hpo_registration__"


class Dispatch(Enum):
    """How arguments reach the workers. Results come back as a list by rank, unless noted."""

    ONE_TO_ALL = auto()  # Every worker gets the same arguments.
    ALL_TO_ALL = auto()  # Scattered when every argument is a list by rank, and otherwise broadcast.
    DP_COMPUTE = auto()  # Every argument must be a list by rank.
    DP_COMPUTE_PROTO = auto()  # DataProtos are cut into chunks, and the results joined into one.
    DP_COMPUTE_METRIC = auto()  # DataProtos are cut into chunks.


class Execute(Enum):
    ALL = auto()
    RANK_ZERO = auto()


@dataclass(frozen=True)
class Registration:
    dispatch_mode: Dispatch | Mapping[str, Callable[..., Any]]
    execute_mode: Execute
    blocking: bool
    materialize_futures: bool


def register(
    dispatch_mode: Dispatch | Mapping[str, Callable[..., Any]] = Dispatch.ALL_TO_ALL,
    execute_mode: Execute = Execute.ALL,
    blocking: bool = True,
    materialize_futures: bool = True,
) -> Callable[[Method], Method]:
    """Expose a worker's method on its group.

    A custom `dispatch_mode` is a mapping with `dispatch_fn(group, *args, **kwargs) -> (args, kwargs)` and
    `collect_fn(group, results)`. With `blocking=False` a call returns a future. With `materialize_futures`, a future
    that is passed as an argument is replaced by its result.
    """
    is_custom = isinstance(dispatch_mode, Mapping) and {"dispatch_fn", "collect_fn"} <= dispatch_mode.keys()
    if not (is_custom or isinstance(dispatch_mode, Dispatch)):
        raise ValueError("dispatch_mode must be a Dispatch, or a mapping with dispatch_fn and collect_fn")
    if not isinstance(execute_mode, Execute):
        raise ValueError("execute_mode must be an Execute")

    def decorate(method: Method) -> Method:
        setattr(method, _ATTRIBUTE, Registration(dispatch_mode, execute_mode, blocking, materialize_futures))
        return method

    return decorate


def registration_of(method: object) -> Registration | None:
    return getattr(method, _ATTRIBUTE, None)
