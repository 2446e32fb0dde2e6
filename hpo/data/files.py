"""The files that a source names: one file, a folder or a pattern."""

import glob
import re
from pathlib import Path
from urllib.parse import unquote

from hpo.errors import DataError

SUFFIXES = (".parquet", ".jsonl", ".json", ".csv", ".tsv")
_NOT_DATA = (".", "_", "~$")  # As in .DS_Store, Spark's _SUCCESS and Excel's lock files.
_SPLIT = re.compile(r"(?<![a-z])(?:(train)|test|val|valid|validation|dev|eval)(?![a-z])")


def data_files(source: str) -> list[Path]:
    """In the order of their names."""
    path = Path(source).expanduser()
    if path.is_dir():
        found = [each for each in path.rglob("*") if not any(map(_is_hidden, each.relative_to(path).parts))]
    elif not path.exists() and glob.has_magic(source):
        found = [Path(each) for each in glob.glob(str(path), recursive=True)]  # noqa: PTH207 (it may be absolute)
        found = [each for each in found if not _is_hidden(each.name) or _is_hidden(path.name)]
    elif path.suffix.lower() in SUFFIXES:
        return [path]
    else:
        raise DataError(f"{source}: hpo reads files that end in {', '.join(SUFFIXES)}.")
    found = sorted(each for each in found if not each.is_dir())
    files = [each for each in found if each.suffix.lower() in SUFFIXES]
    others = [each for each in found if each.suffix.lower() not in SUFFIXES]
    skipped = f" Skipped: {_listed(others)}." if others else ""
    if not files:
        raise DataError(f"{source} has no file that ends in {', '.join(SUFFIXES)}.{skipped}")
    if path.is_dir():
        _check_one_split(source, [each.relative_to(path) for each in files])
    print(f"{source}: reading {_listed(files)}.{skipped}")
    return files


def partition_columns(source: str, file: Path) -> dict[str, str]:
    """Partitioned Parquet keeps some columns only in the names of its folders, as in data_source=math/0.parquet."""
    folder = Path(source).expanduser()
    below = file.parent.relative_to(folder).parts if folder.is_dir() else ()
    pairs = (part.split("=", 1) for part in below if "=" in part)
    return {unquote(name): unquote(value) for name, value in pairs if value != "__HIVE_DEFAULT_PARTITION__"}


def _is_hidden(name: str) -> bool:
    return name.startswith(_NOT_DATA)


def _listed(files: list[Path]) -> str:
    return ", ".join(each.name for each in files[:5]) + (f" and {len(files) - 5:,} more" if len(files) > 5 else "")


def _check_one_split(source: str, files: list[Path]) -> None:
    by_kind = {bool(named[1]): each for each in reversed(files) if (named := _SPLIT.search(str(each).lower()))}
    if len(by_kind) > 1:
        raise DataError(
            f"{source} holds both {by_kind[True]} and {by_kind[False]}, which look like different splits. "
            f"Name the files that you mean by a pattern, such as '{source.rstrip('/')}/train*'."
        )
