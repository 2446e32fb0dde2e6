"""Files and folders that appear whole or not at all, wherever the process is killed."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_PARTIAL, _DISCARDED = "partial", "discarded"


def write_text(path: Path, text: str) -> None:
    with write_file(path) as partial:
        # A lone surrogate cannot be encoded as UTF-8. Its backslash escape is also its JSON escape.
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


@contextmanager
def write_file(path: Path, keep_old_as: Path | None = None) -> Iterator[Path]:
    """Yield the file to write. When the block ends, it takes the place of `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = _hidden_twin(path, _PARTIAL)
    try:
        yield partial
        sync(partial)
        if keep_old_as and path.exists():
            path.replace(keep_old_as)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)  # On a full disk, a leftover partial file would use up the remaining space.
    sync(path.parent)


@contextmanager
def write_folder(path: Path, keep_old_as: Path | None = None) -> Iterator[Path]:
    """Yield an empty folder, which takes the place of `path` once the block ends without an error."""
    partial = _hidden_twin(path, _PARTIAL)
    _remove(partial)
    partial.mkdir(parents=True)
    try:
        yield partial
        for written in [*partial.rglob("*"), partial]:
            sync(written)
    except BaseException:
        _remove(partial)
        raise
    if keep_old_as and path.exists():
        _remove(keep_old_as)
        path.rename(keep_old_as)
    replaced = _set_aside(path) if path.exists() else None
    partial.rename(path)
    sync(path.parent)
    if replaced:
        _remove(replaced)


def link_files(source: Path, target: Path) -> None:
    """Hard-link each file of `source` into `target`, or copy it where linking fails."""
    for file in (path for path in source.rglob("*") if path.is_file()):
        twin = target / file.relative_to(source)
        twin.parent.mkdir(parents=True, exist_ok=True)
        _remove(partial := _hidden_twin(twin, _PARTIAL))
        try:
            partial.hardlink_to(file)
        except OSError:
            shutil.copyfile(file, partial)
            sync(partial)
        partial.replace(twin)


def remove_folder(path: Path) -> None:
    """Remove a folder, renaming it first so that it is never seen half deleted."""
    _remove(_set_aside(path))


def recover(parent: Path) -> None:
    """Finish or undo what a killed process left half done in `parent`."""
    for partial in parent.glob(f".*.{_PARTIAL}"):
        path = parent / partial.name[1:].removesuffix(f".{_PARTIAL}")
        if _hidden_twin(path, _DISCARDED).exists() and not path.exists():
            partial.rename(path)  # Killed between the two renames, when the new folder was already whole.
        else:
            _remove(partial)
    for discarded in parent.glob(f".*.{_DISCARDED}"):
        _remove(discarded)


def _remove(path: Path) -> None:
    """Remove a file or a folder. For a symbolic link, remove only the link."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _set_aside(path: Path) -> Path:
    discarded = _hidden_twin(path, _DISCARDED)
    _remove(discarded)
    return path.rename(discarded)


def _hidden_twin(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}.{suffix}")


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
