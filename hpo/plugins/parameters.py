"""Which arguments a plug-in takes, and whether it can read the parameters that its user gives it."""

import inspect
import logging
import re
from collections.abc import Callable, Mapping
from typing import Any

from hpo.errors import ConfigError, did_you_mean

logger = logging.getLogger(__name__)


def takes(function: Callable[..., Any], name: str) -> bool:
    """Return whether the function accepts this keyword, by name or among its `**kwargs`."""
    parameters = inspect.signature(function).parameters
    return name in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())


def own_parameters(function: Callable[..., Any], given: Mapping[str, Any], key: str) -> dict[str, Any]:
    """Return the parameters to pass as keywords. The function may read the others from its `config`."""
    named = inspect.signature(function).parameters
    for name in given.keys() - named.keys():
        problem = f"{key}.{name} is not a parameter of {getattr(function, '__name__', function)}"
        if not takes(function, "config"):
            raise ConfigError(f"{problem}.{did_you_mean(name, named)}")
        if not may_read(function, name):
            logger.warning(f"Warning: {problem}, and its file never names it.{did_you_mean(name, named)}")
    return {name: value for name, value in given.items() if takes(function, name)}


def may_read(plugin: Any, name: str) -> bool:
    """Return False if the file that defines this function or class does not have the name anywhere."""
    try:
        lines, _ = inspect.findsource(inspect.unwrap(plugin))
    except (OSError, TypeError):  # It has no source to look at.
        return True
    return bool(re.search(rf"\b{re.escape(name)}\b", "".join(lines)))
