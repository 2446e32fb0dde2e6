"""Importing a user's code from a `.py` file or by module name."""

import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from hpo.aliases import what_to_use
from hpo.errors import ConfigError, did_you_mean, user_traceback
from hpo.plugins.folders import FILE_MODULE_PREFIX, make_way_for, watch_folder, watch_module


def names_a_file(source: str) -> bool:
    return source.endswith(".py") or "/" in source.removeprefix("pkg://")


def import_source(source: str) -> ModuleType:
    """Import a file or a module. Either runs once, however often it is named, until it is forgotten as out of date."""
    if names_a_file(source) and not Path(source).expanduser().is_file():
        raise ConfigError(f"{source}: no such file")
    try:
        if names_a_file(source):
            return _import_file(Path(source).expanduser().resolve())
        module = importlib.import_module(name := source.removeprefix("pkg://"))
        watch_module(name)
        return module
    except Exception as error:
        raise ConfigError(f"Importing {source} failed:\n{user_traceback(error)}{_advice(error)}") from error


def _advice(error: Exception) -> str:
    module = error.name if isinstance(error, ImportError) else None
    if module == "verl":
        return "\nChange verl to hpo in its imports."
    is_ours = module and module.startswith("hpo.") and not isinstance(error, ModuleNotFoundError)
    return f"\n{what_to_use(str(module))}" if is_ours else ""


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
    name = f"{FILE_MODULE_PREFIX}{path.stem.replace('.', '_')}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    make_way_for(path.parent)
    watch_folder(path.parent)
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ImportError(f"{path} is not a Python file")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        # Compile the source, because cached bytecode may be from an earlier edit of the same size and second.
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    finally:
        watch_folder(path.parent)  # Watch again, to include the packages that the file has imported.
    return module
