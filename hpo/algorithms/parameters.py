"""The parameters that a user gives to an estimator or a loss of their own."""

import inspect
import logging
import re
from collections.abc import Callable, Mapping
from typing import Any

from hpo.errors import ConfigError, did_you_mean

logger = logging.getLogger(__name__)


def own_parameters(function: Callable[..., Any], given: Mapping[str, Any], key: str) -> dict[str, Any]:
    """Return the parameters to pass as keywords. The function may read the others from its `config`."""
    named = inspect.signature(function).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in named.values())
    for name in given.keys() - named.keys():
        problem = f"{key}.{name} is not a parameter of {getattr(function, '__name__', function)}"
        if not takes_any and "config" not in named:
            raise ConfigError(f"{problem}.{did_you_mean(name, named)}")
        if not _may_be_read(name, function):
            logger.warning(f"Warning: {problem}, and its file never names it.{did_you_mean(name, named)}")
    return {name: value for name, value in given.items() if takes_any or name in named}


def _may_be_read(name: str, function: Callable[..., Any]) -> bool:
    try:
        lines, _ = inspect.findsource(inspect.unwrap(function))
    except (OSError, TypeError):  # It has no source to look at.
        return True
    return bool(re.search(rf"\b{re.escape(name)}\b", "".join(lines)))
