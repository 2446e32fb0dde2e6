"""Importing a user's code from a `.py` file or by module name, here or on another machine."""

import atexit
import hashlib
import importlib
import importlib.util
import shutil
import site
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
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


@dataclass(frozen=True)
class ShippedCode:
    """A plug-in with its source, for a machine that may not have its files.

    That is the `.py` files beside it, and those of each package beside it that has been imported.
    """

    source: str
    root: Path | None = None  # The folder that they are in. None for what is installed, as it must be everywhere.
    files: tuple[tuple[Path, bytes], ...] = ()

    @classmethod
    def of(cls, source: str) -> "ShippedCode":
        module = import_source(source)
        path = Path(module.__file__).resolve() if getattr(module, "__file__", None) else None  # type: ignore[arg-type]
        installed = (*site.getsitepackages(), site.getusersitepackages())
        if path is None or (not names_a_file(source) and any(path.is_relative_to(place) for place in installed)):
            return cls(source)
        depth = 0 if names_a_file(source) else module.__name__.count(".") + (path.name == "__init__.py")
        root, found = path.parents[depth], {path, *path.parents[depth].glob("*.py")}
        for name, imported in list(sys.modules.items()):
            top, file = name.partition(".")[0], getattr(imported, "__dict__", {}).get("__file__")
            if top != "hpo" and isinstance(file, str) and Path(file).is_relative_to(root / top):
                found |= {Path(file), *Path(file).parent.glob("*.py")}
        files = tuple((file.relative_to(root), file.read_bytes()) for file in sorted(found) if file.is_file())
        return cls(str(path) if names_a_file(source) else source, root, files)

    def load(self) -> ModuleType:
        """Import it from its own place if the same files are there, and otherwise from a copy."""
        if (root := self.root) is None:
            return import_source(self.source)
        if not all((root / name).is_file() and (root / name).read_bytes() == code for name, code in self.files):
            root = Path(tempfile.mkdtemp(prefix="hpo-plugin-"))
            atexit.register(shutil.rmtree, root, ignore_errors=True)
            for name, code in self.files:
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                (root / name).write_bytes(code)
        if names_a_file(self.source):
            return import_source(str(root / Path(self.source).name))
        sys.path.insert(0, str(root))
        return import_source(self.source)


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
