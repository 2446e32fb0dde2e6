"""The two helpers that verl's agent loops import from its profiler and its tracer."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

Function = TypeVar("Function")


@contextmanager
def simple_timer(name: str, timing_raw: dict[str, float]) -> Iterator[None]:
    """Add the block's seconds to `timing_raw[name]`."""
    start = time.perf_counter()
    yield
    timing_raw[name] = timing_raw.get(name, 0.0) + time.perf_counter() - start


def rollout_trace_op(function: Function) -> Function:
    """Leave the function as it is, as verl does with tracing off. The `trace` keys are refused, so it is never on."""
    return function
