"""`utils.metric`: reducing several values of a metric to one."""

from collections.abc import Callable
from enum import Enum
from typing import Any

import numpy as np


class AggregationType(Enum):
    MEAN = "mean"
    SUM = "sum"
    MIN = "min"
    MAX = "max"


class Metric:
    """A metric's values, with the way to reduce them."""

    def __init__(self, aggregation: str | AggregationType, value: Any = None) -> None:
        self.aggregation, self.values = AggregationType(aggregation), list[float]()
        if value is not None:
            self.append(value)

    def append(self, value: Any) -> None:
        if isinstance(value, Metric):
            self.extend(value)
        else:
            self.values.append(float(value))

    def extend(self, values: Any) -> None:
        if isinstance(values, Metric) and values.aggregation != self.aggregation:
            raise ValueError(f"A {values.aggregation.value} cannot be added to a {self.aggregation.value}")
        self.values += map(float, values.values if isinstance(values, Metric) else values)

    def aggregate(self) -> float:
        reduce: Callable[[list[float]], float] = getattr(np, self.aggregation.value)
        return reduce(self.values)


def reduce_metrics(metrics: dict[str, Any]) -> dict[str, Any]:
    """Replace each list by its mean, or by its extreme if the name has max or min in it."""
    for name, values in metrics.items():
        kind = next((each for each in ("max", "min") if each in name), "mean")
        metrics[name] = values.aggregate() if isinstance(values, Metric) else getattr(np, kind)(values)
    return metrics
