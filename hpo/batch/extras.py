"""The numbers among a reward's or an agent's extras, as metrics count them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hpo.protocol import object_column

ACCURACY = "acc"


def numeric_extras(samples: Sequence[Mapping[str, Any]]) -> dict[str, np.ndarray]:
    """Return each name that has a number in any sample, with one value a sample. NaN stands where there is none."""
    columns: dict[str, np.ndarray] = {}
    for row, extras in enumerate(samples):
        for name, value in extras.items():
            if isinstance(value, int | float) and math.isfinite(value):
                if name not in columns:
                    columns[name] = np.full(len(samples), np.nan)
                columns[name][row] = value
    return columns


def as_columns(rows: Sequence[Mapping[str, Any]]) -> dict[str, np.ndarray]:
    """Return an array for each name: of floats with NaN for a missing one, or else of objects with None."""
    columns = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        values = [row.get(name) for row in rows]
        is_numeric = all(isinstance(value, int | float | None) for value in values)
        columns[name] = np.array(values, dtype=np.float64) if is_numeric else object_column(values)
    return columns
