"""Rows from Parquet and hub data sets, as plain Python values."""

import json
import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from hpo.data import limits
from hpo.data.json_rows import parse_cell
from hpo.errors import DataError

logger = logging.getLogger(__name__)

_BATCH_BYTES = 1 << 25


def parquet_rows(name: str, path: Path, batch_size: int, reported: set[str]) -> Iterator[tuple[str, Any]]:
    try:
        with pq.ParquetFile(path) as parquet:
            fitting = _BATCH_BYTES * parquet.metadata.num_rows // path.stat().st_size  # Rows may hold images.
            yield from arrow_rows(name, parquet.iter_batches(max(min(batch_size, fitting), 1)), reported)
    except pa.ArrowException as error:
        raise DataError(f"Cannot read {name}: {error}") from error


def arrow_rows(name: str, batches: Iterable[Any], reported: set[str]) -> Iterator[tuple[str, Any]]:
    """Yield each row with its location, reading a null as an absent key.

    Arrow pads every row with nulls for the keys of other rows, and does not record which nulls were really written.
    Each affected key is logged once and added to `reported`.
    """
    done = 0
    for batch in batches:
        _check_limits(name, batch, done)
        absent: set[str] = set()
        try:
            rows = _values(batch.to_struct_array(), "", absent)
        except (KeyError, OverflowError, ValueError) as error:
            raise DataError(f"{name}, rows {done + 1} to {done + len(batch)}: cannot read a value: {error}") from None
        if news := sorted(absent - reported):
            logger.info(f"{name}: where a row has a null for {', '.join(news):.300}, it is read without that key.")
            reported |= absent
        yield from ((f"{name}, row {number}", row) for number, row in enumerate(rows, done + 1))
        done += len(batch)


def column_values(array: Any) -> list[Any]:
    """Return an Arrow array's values as they would be in the rows that are read."""
    return _values(array, "", set())


def _check_limits(name: str, batch: Any, done: int) -> None:
    if done == 0:
        level = list(batch.schema)
        for _ in range(limits.MAX_DEPTH):
            level = [each.type.field(number) for each in level for number in range(each.type.num_fields)]
        if level:
            raise DataError(f"{name}: {limits.TOO_DEEP}")
    if batch.nbytes > limits.MAX_ROW_SIZE:
        for row in range(len(batch)):
            alone = batch.slice(row, 1)  # `nbytes` also counts any dictionary that is shared with other rows.
            if alone.nbytes > limits.MAX_ROW_SIZE and len(repr(alone.to_pylist())) > limits.MAX_ROW_SIZE:
                raise DataError(f"{name}, row {done + row + 1}: {limits.TOO_LARGE}")


def _values(array: Any, path: str, absent: set[str]) -> list[Any]:
    """Convert an Arrow array to Python values column by column, so only columns with nulls pay for dropping them."""
    kind = array.type
    if getattr(kind, "extension_name", None) == "arrow.json":  # How `datasets` stores a column of mixed types.
        return [None if text is None else _json_value(text) for text in array.storage.to_pylist()]
    if pa.types.is_struct(kind):
        values = _objects(array, path, absent)
    elif pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        items, lengths = _values(array.flatten(), path, absent), pc.list_value_length(array).fill_null(0)
        values = [items[start:end] for start, end in pairwise(accumulate(lengths.to_pylist(), initial=0))]
    else:
        return array.to_pylist(maps_as_pydicts="strict" if kind.num_fields else None)  # The option makes it slow.
    if array.null_count:
        return [
            value if is_valid else None for value, is_valid in zip(values, array.is_valid().to_pylist(), strict=True)
        ]
    return values


def _objects(array: Any, path: str, absent: set[str]) -> list[Any]:
    names = [each.name for each in array.type]
    if twice := [name for name, times in Counter(names).items() if times > 1]:
        raise ValueError(f"the key {twice[0]!r} is there twice")
    objects: list[dict[str, Any]] = [{} for _ in range(len(array))]
    for name, column in zip(names, array.flatten(), strict=True):
        inner = f"{path}.{name}" if path else name
        pairs: Iterable[Any] = zip(objects, _values(column, inner, absent), strict=True)
        # A column of the null type has no value in any row, so its nulls cannot be padding and are kept.
        if column.null_count > array.null_count and not pa.types.is_null(column.type):
            absent.add(inner)
            pairs = (pair for pair in pairs if pair[1] is not None)
        for each, value in pairs:
            each[name] = value
    return objects


def _json_value(text: str) -> Any:
    try:
        return parse_cell(text)
    except json.JSONDecodeError:
        return text  # `datasets` leaves the quotes off a string that it takes for JSON, such as 007.
