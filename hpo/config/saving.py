"""The configuration as it is written to the run directory and sent to trackers."""

import re
from dataclasses import asdict
from typing import Any

from hpo.config.schema import Config

_SECRET_NAME = re.compile(
    r"api[_-]?key|secret|passw(or)?d|credential|authorization|^(key|token|auth)$"
    r"|(access|api|auth|bearer|hf|hub|judge|session)[_-]token$|(access|auth|judge|openai|private|wandb)[_-]key$",
    re.IGNORECASE,
)
_URL_LOGIN = re.compile(r"(?<=://)[^/@\s]+@")


def without_secrets(config: Config) -> dict[str, Any]:
    return _scrub(asdict(config))


def argument_without_secrets(argument: str) -> str:
    """One `key=value` of the command line, whose value may be a dictionary with keys of its own."""
    names = re.findall(r"([\w-]+)[\"']?\s*[=:]", argument)
    if any(_SECRET_NAME.search(name) for name in names):
        return f"{argument.partition('=')[0]}=***"
    return _scrub(argument)


def _scrub(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _scrub(item) for name, item in value.items() if not _SECRET_NAME.search(str(name))}
    if isinstance(value, list):
        return [_scrub(item) for item in value]
    return _URL_LOGIN.sub("", value) if isinstance(value, str) else value
