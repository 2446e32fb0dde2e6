"""Reading rows as plain Python values, each with the place that it came from."""

import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from hpo.config.sources import FILE_SUFFIXES, GENERATED_PREFIX, HUB_NAME, source_kind
from hpo.data.generated import generated_rows
from hpo.errors import DataError, import_extra


class Record(NamedTuple):
    place: str  # Such as "train.jsonl, line 7".
    fields: dict[str, Any]


def read_records(source: str, hub_splits: tuple[str, ...] = ("train",)) -> Iterator[Record]:
    """The rows of a file, a generated task, or a hub data set's named split or else its first of `hub_splits`."""
    kind = source_kind(source)
    if kind == "generated":
        rows = _numbered(generated_rows(source.removeprefix(GENERATED_PREFIX)))
    else:
        rows = _numbered(_hub_rows(source, hub_splits)) if kind == "hub" else _file_rows(source)
    for where, row in rows:
        if not isinstance(row, dict):
            raise DataError(f"{source}, {where}: a row must be an object with named fields, not {row!r:.60}")
        yield Record(f"{source}, {where}", row)


def _numbered(rows: Iterator[Any]) -> Iterator[tuple[str, Any]]:
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _file_rows(source: str) -> Iterator[tuple[str, Any]]:
    path = Path(source).expanduser()
    suffix = path.suffix.lower()
    if suffix not in FILE_SUFFIXES:
        raise DataError(f"{source}: hpo reads files that end in {', '.join(FILE_SUFFIXES)}.")
    try:
        if suffix == ".parquet":
            with pq.ParquetFile(path) as file:
                yield from _numbered(row for batch in file.iter_batches(1024) for row in _plain_rows(batch))
        else:
            yield from _json_rows(source, path)
    except (OSError, pa.ArrowException) as error:
        raise DataError(f"Cannot read {source}: {error}") from error


def _json_rows(source: str, path: Path) -> Iterator[tuple[str, Any]]:
    """The content tells an array from JSON Lines, since `datasets` and pandas write lines to `.json` too."""
    with path.open("rb") as raw:
        encoding = json.detect_encoding(raw.peek(4)[:4])
        # A bad byte is carried along, so that it is reported with its line.
        file = io.TextIOWrapper(raw, encoding=encoding, errors="surrogateescape")
        try:
            is_array = next((line for line in file if line.strip()), "").lstrip().startswith("[")
            file.seek(0)
            if is_array:
                yield from _numbered(iter(_parse(file.read(), source, 1)))
            else:
                numbered = ((number, line) for number, line in enumerate(file, 1) if line.strip())
                yield from ((f"line {number}", _parse(line.rstrip(), source, number)) for number, line in numbered)
        except UnicodeDecodeError as error:
            raise DataError(f"{source} is not valid {encoding}: {error.reason}.") from None


def _parse(text: str, source: str, first_line: int) -> Any:
    try:
        text.encode()
        return json.loads(text)
    except UnicodeEncodeError as error:
        line = first_line + text.count("\n", 0, error.start)
        raise DataError(f"{source}, line {line}: not UTF-8. Save the file in that encoding.") from None
    except json.JSONDecodeError as error:
        raise DataError(
            f"{source}, line {first_line + error.lineno - 1}: not valid JSON ({error.msg}, column {error.colno}). "
            "A file holds one object a line, or one array of objects."
        ) from None
    except (RecursionError, ValueError) as error:
        raise DataError(f"{source}, line {first_line}: cannot read this JSON: {error}") from None


def _plain_rows(table: Any) -> Iterator[dict[str, Any]]:
    kind = pa.struct(list(table.schema))
    return (_without_filler(row, kind) for row in table.to_pylist(maps_as_pydicts="strict"))


def _without_filler(value: Any, kind: Any) -> Any:
    """Arrow gives every row the keys of all rows, as nulls. A key that is null in all of them was really written."""
    if isinstance(value, dict) and pa.types.is_struct(kind):
        types = {name: kind.field(name).type for name in value}
        kept = (name for name in value if value[name] is not None or pa.types.is_null(types[name]))
        return {name: _without_filler(value[name], types[name]) for name in kept}
    if isinstance(value, list) and value and isinstance(value[0], dict | list | None):
        return [_without_filler(item, getattr(kind, "value_type", pa.null())) for item in value]
    return value


def _hub_rows(source: str, default_splits: tuple[str, ...]) -> Iterator[dict[str, Any]]:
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
    for table in loaded.with_format("arrow").iter(1024):
        yield from _plain_rows(table)
