"""Writing rows to a Parquet or JSON Lines file that the readers here take back."""

import base64
import json
import tempfile
from collections.abc import Sequence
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

    columns = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        values = [row.get(name) for row in rows]
        try:
            columns[name] = pa.array(values)
            pq.write_table(pa.table({name: columns[name][:0]}), pa.BufferOutputStream())  # It has no empty objects.
        except (pa.ArrowException, OverflowError, UnicodeError):  # A column of mixed types is stored as JSON.
            texts = [None if each is None else _as_json(each).encode(errors="backslashreplace") for each in values]
            columns[name] = pa.ExtensionArray.from_storage(pa.json_(), pa.array(texts, pa.string()))
    pq.write_table(pa.table(columns), path)


def _as_json(value: Any) -> str:
    def as_text(other: Any) -> str:
        return base64.b64encode(other).decode() if isinstance(other, bytes) else str(other)

    return json.dumps(value, ensure_ascii=False, default=as_text)
