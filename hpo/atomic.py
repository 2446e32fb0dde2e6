"""Files and folders that appear whole or not at all, wherever the process is killed."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_PARTIAL, _DISCARDED = "partial", "discarded"


def write_text(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = _hidden_twin(path, _PARTIAL)
    partial.write_text(text, encoding="utf-8")
    _sync(partial)
    partial.replace(path)
    _sync(path.parent)


@contextmanager
def write_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder, which takes the place of `path` once the block ends without an error."""
    partial = _hidden_twin(path, _PARTIAL)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        for written in [*partial.rglob("*"), partial]:
            _sync(written)
    except BaseException:
        shutil.rmtree(partial, ignore_errors=True)
        raise
    replaced = _set_aside(path) if path.exists() else None
    partial.rename(path)
    _sync(path.parent)
    if replaced:
        shutil.rmtree(replaced)


def remove_folder(path: Path) -> None:
    """Remove a folder so that no half of it is ever seen under its name."""
    shutil.rmtree(_set_aside(path))


def recover(parent: Path) -> None:
    """Finish or undo what a killed process left half done in `parent`."""
    for partial in parent.glob(f".*.{_PARTIAL}"):
        path = parent / partial.name[1:].removesuffix(f".{_PARTIAL}")
        if _hidden_twin(path, _DISCARDED).exists() and not path.exists():
            partial.rename(path)  # Killed between the two renames, when the new folder was already whole.
        elif partial.is_dir():
            shutil.rmtree(partial)
        else:
            partial.unlink()
    for discarded in parent.glob(f".*.{_DISCARDED}"):
        shutil.rmtree(discarded)


def _set_aside(path: Path) -> Path:
    discarded = _hidden_twin(path, _DISCARDED)
    shutil.rmtree(discarded, ignore_errors=True)
    return path.rename(discarded)


def _hidden_twin(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}.{suffix}")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
