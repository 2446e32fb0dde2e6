"""Importing a user's code from a `.py` file or by module name."""

import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from hpo.errors import ConfigError, did_you_mean, user_traceback


def names_a_file(source: str) -> bool:
    return source.endswith(".py") or "/" in source.removeprefix("pkg://")


def import_source(source: str) -> ModuleType:
    """Import a file or a module. Either runs once in a process, however often it is named."""
    if names_a_file(source) and not Path(source).expanduser().is_file():
        raise ConfigError(f"{source}: no such file")
    try:
        if names_a_file(source):
            return _import_file(Path(source).expanduser().resolve())
        return importlib.import_module(source.removeprefix("pkg://"))
    except Exception as error:
        raise ConfigError(f"Importing {source} failed:\n{user_traceback(error)}") from error


def import_plugins(sources: Iterable[str]) -> None:
    for source in sources:
        import_source(source)


def import_object(source: str, name: str) -> Any:
    module = import_source(source)
    if not hasattr(module, name):
        raise ConfigError(f"{source} does not define {name}.{did_you_mean(name, vars(module))}")
    return getattr(module, name)


def _import_file(path: Path) -> ModuleType:
    # The path's hash keeps two files called reward.py apart, and keeps math.py from hiding the real one.
    name = f"hpo_plugin_{path.stem.replace('.', '_')}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ImportError(f"{path} is not a Python file")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # So that it can import the files beside it.
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
