"""Reading rows as plain Python values, each with the place that it came from."""

from collections.abc import Generator, Iterable, Iterator, Mapping
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple

from hpo.config.sources import GENERATED_PREFIX, HUB_NAME, source_kind
from hpo.data.csv_rows import Columns, csv_rows
from hpo.data.files import data_files, partition_columns
from hpo.data.generated import generated_rows
from hpo.data.json_rows import json_rows
from hpo.data.text_files import open_text
from hpo.errors import DataError, import_extra
from hpo.plugins import memory

_BATCH = 1024
_USUAL_SEPARATORS = {".csv": ",", ".tsv": "\t"}


class Record(NamedTuple):
    place: str  # Such as "train.jsonl, line 7".
    fields: dict[str, Any]


def read_records(
    source: str, hub_splits: tuple[str, ...] = ("train",), columns: Columns = ("prompt",)
) -> Iterator[Record]:
    """Yield the rows of files, a generated task or a hub data set (by default the first of `hub_splits` that it has).

    A CSV or TSV file must have the first of `columns`, and may spell any of them with capitals or spaces.
    """
    return (record for _, record in records_with_folders(source, hub_splits, columns))


def records_with_folders(
    source: str, hub_splits: tuple[str, ...], columns: Columns
) -> Generator[tuple[Path, Record], None, None]:
    """Yield the rows of `read_records`, each with the folder that its relative paths start from."""
    if source_kind(source) == "file":
        reported: set[str] = set()
        for path in data_files(source):
            yield from zip(repeat(path.parent), _records(_rows_of_file(source, path, columns, reported)))
    else:
        yield from zip(repeat(Path()), _records(_rows_of_no_file(source, hub_splits)))


def _rows_of_no_file(source: str, hub_splits: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    if source_kind(source) == "generated":
        return _numbered(source, generated_rows(source.removeprefix(GENERATED_PREFIX)))
    if source_kind(source) == "memory":
        return _numbered(source, map(plain_values, memory.held(source)))
    from hpo.data.arrow_rows import arrow_rows  # Imported late, so that other sources need no pyarrow.

    return arrow_rows(source, _hub_batches(source, hub_splits), set())


def _numbered(source: str, rows: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    return ((f"{source}, row {number}", row) for number, row in enumerate(rows, 1))


def plain_values(value: Any) -> Any:
    """Return a copy of a row from the user's code as a file would give it, with lists and numbers of Python's own."""
    if isinstance(value, Mapping):
        return {name: plain_values(each) for name, each in value.items()}
    if hasattr(value, "tolist"):  # NumPy's and torch's arrays and scalars.
        value = value.tolist()
    return [*map(plain_values, value)] if isinstance(value, list | tuple) else value


def _records(rows: Iterator[tuple[str, Any]]) -> Iterator[Record]:
    for place, row in rows:
        if not isinstance(row, dict):
            raise DataError(f"{place}: a row must be an object with named fields, not {row!r:.60}")
        yield Record(place, row)


def _rows_of_file(source: str, path: Path, columns: Columns, reported: set[str]) -> Iterator[tuple[str, Any]]:
    name, suffix = source if path == Path(source).expanduser() else str(path), path.suffix.lower()
    try:
        if suffix == ".parquet":
            from hpo.data.arrow_rows import parquet_rows

            rows, common = parquet_rows(name, path, _BATCH, reported), partition_columns(source, path)
            yield from ((place, common | row) for place, row in rows) if common else rows
        else:
            with open_text(path) as file:
                separator = _USUAL_SEPARATORS.get(suffix)
                yield from csv_rows(name, file, columns, separator) if separator else json_rows(name, file)
    except OSError as error:
        raise DataError(f"Cannot read {name}: {error}") from error


def _hub_batches(source: str, default_splits: tuple[str, ...]) -> Iterator[Any]:
    datasets = import_extra("datasets", "hub", f"{source} is not a file here, and the hub")
    parts = HUB_NAME.fullmatch(source)
    assert parts is not None
    try:
        loaded = datasets.load_dataset(parts["name"], parts["subset"], split=parts["split"])
    except Exception as error:  # datasets, the hub's client and its HTTP library each have their own classes.
        raise DataError(f"{source} is not a file here, and loading it from the hub failed: {error}") from error
    if parts["split"] is None:
        split = next((name for name in default_splits if name in loaded), None)
        if split is None:
            raise DataError(
                f"{source} has no {' or '.join(default_splits)} split. Name one of {list(loaded)} after an @."
            )
        loaded = loaded[split]
    for table in loaded.with_format("arrow").iter(_BATCH):
        yield from table.to_batches()
