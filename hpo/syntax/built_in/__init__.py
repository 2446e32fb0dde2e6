"""The built-in syntaxes. Each file here registers its own."""

import importlib
import pkgutil

from hpo.registry import SYNTAXES

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
SYNTAXES.built_in = tuple(SYNTAXES.parts)
