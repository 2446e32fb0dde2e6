"""Writing rows to a Parquet or JSON Lines file that the readers here take back."""

import base64
import json
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from hpo import atomic
from hpo.config.sources import source_kind
from hpo.data.files import data_files
from hpo.errors import ConfigError


def check_writable(path: Path, sources: Sequence[str]) -> None:
    """Raise now if the file could not be written after hours of work, or if it is one of those that are read."""
    inputs = (file for source in sources if source_kind(source) == "file" for file in data_files(source))
    if path.resolve() in map(Path.resolve, inputs):
        raise ConfigError(f"data.output_path={path} is one of data.train_files.")
    if path.is_dir():
        raise ConfigError(f"data.output_path={path} is a folder.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise ConfigError(f"data.output_path: cannot write to the folder {path.parent}: {error.strerror}.") from None


def write_table(path: Path, rows: Sequence[dict[str, Any]]) -> None:
    """Write the file whole or not at all. One that is there already is kept, with .earlier after its name."""
    with atomic.write_file(path, keep_old_as=path.with_name(f"{path.name}.earlier")) as partial:
        if path.suffix.lower() == ".parquet":
            _write_parquet(partial, rows)
        else:
            with partial.open("w", encoding="utf-8", errors="backslashreplace") as file:
                file.writelines(f"{_as_json(row)}\n" for row in rows)


def _write_parquet(path: Path, rows: Sequence[dict[str, Any]]) -> None:
    import pyarrow as pa  # Imported late, so that other files need no pyarrow.
    import pyarrow.parquet as pq

    names = dict.fromkeys(name for row in rows for name in row)
    pq.write_table(pa.table({name: _column([row.get(name) for row in rows]) for name in names}), path)


def _column(values: list[Any]) -> Any:
    """Return the values in a type of Parquet's own, or as JSON if no such type would give them back as they are."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    from hpo.data.arrow_rows import column_values

    with suppress(pa.ArrowException, OverflowError, UnicodeError):
        typed = pa.array(values)
        pq.write_table(pa.table({"values": typed[:0]}), pa.BufferOutputStream())  # It has no type for an empty object.
        if _is_same(column_values(typed), values):
            return typed
    texts = [None if each is None else _as_json(each).encode(errors="backslashreplace") for each in values]
    return pa.ExtensionArray.from_storage(pa.json_(), pa.array(texts, pa.string()))


def _is_same(read: Any, given: Any) -> bool:
    """Compare the types too, since Arrow turns 1 into 1.0 beside a float."""
    if isinstance(read, dict) and isinstance(given, dict):
        return all(_is_same(read.get(name), value) for name, value in given.items())
    if isinstance(read, list) and isinstance(given, list | tuple):
        return all(map(_is_same, read, given))
    return type(read) is type(given)


def _as_json(value: Any) -> str:
    def as_text(other: Any) -> str:
        return base64.b64encode(other).decode() if isinstance(other, bytes) else str(other)

    return json.dumps(value, ensure_ascii=False, default=as_text)
