"""Building the tools and the simulated users that the `multi_turn` keys name."""

import inspect
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from hpo.config.agent_schema import PYTHON_TOOL, MultiTurnConfig
from hpo.errors import ConfigError, as_config_error
from hpo.plugins import import_object, import_source
from hpo.sandbox import Sandbox
from hpo.tools.functions import FunctionTool, is_marked
from hpo.tools.python import python_tool
from hpo.tools.schemas import OpenAIFunctionToolSchema


def load_tools(settings: MultiTurnConfig, sandbox: Sandbox | None = None, others: Iterable[Any] = ()) -> dict[str, Any]:
    """Return by name the tools that the settings name, after `others`."""
    tools = list(others)
    by_source = [
        (s, [python_tool(sandbox or Sandbox())] if s == PYTHON_TOOL else _functions(s)) for s in settings.tools
    ]
    if path := settings.function_tool_path:
        by_source.append((path, _marked_functions(path)))
    for source, functions in by_source:
        for function in functions:
            with as_config_error(f"Reading {function.__name__} in {source} as a tool"):
                tools.append(FunctionTool(function))
    for entry, tool_class in _classes(settings.tool_config_path, "tools"):
        with as_config_error(f"Building {entry['class_name']}"):
            schema = entry.get("tool_schema") and OpenAIFunctionToolSchema(entry["tool_schema"])
            tools.append(tool_class(entry.get("config") or {}, schema))
            tools[-1].tool_schema = getattr(tools[-1], "tool_schema", schema)
    return _by_name([(tool.tool_schema["function"]["name"], tool) for tool in tools], "tools")


def load_interactions(settings: MultiTurnConfig) -> dict[str, Any]:
    named = []
    for entry, user_class in _classes(settings.interaction_config_path, "interaction"):
        name = entry.get("name") or user_class.__name__.removesuffix("Interaction").lower()
        with as_config_error(f"Building {entry['class_name']}"):
            named.append((name, user_class((entry.get("config") or {}) | {"name": name})))
    return _by_name(named, "simulated users")


def read_yaml(path: str, resolve: bool = False) -> Any:
    try:
        # Read it with OmegaConf, as verl does. Plain PyYAML would read 1e-3 as text.
        with Path(path).expanduser().open("rb") as file:
            return OmegaConf.to_container(OmegaConf.load(file), resolve=resolve)
    except (OSError, OmegaConfBaseException, yaml.YAMLError) as error:
        raise ConfigError(f"Cannot read {path}: {error}") from None


def _by_name(named: list[tuple[str, Any]], kind: str) -> dict[str, Any]:
    names = [name for name, _ in named]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ConfigError(f"Two {kind} are called {twice[0]}.")
    return dict(named)


def _functions(source: str) -> list[Any]:
    """Return the function that `file.py:name` names, or else all public functions that the file or module defines."""
    if named := re.fullmatch(r"(.+):(\w+)", source):
        return [import_object(*named.groups())]
    module = import_source(source)
    own = [each for each in vars(module).values() if inspect.isfunction(each) and each.__module__ == module.__name__]
    if not (public := [each for each in own if not each.__name__.startswith("_")]):
        raise ConfigError(f"{source} defines no public function to use as a tool.")
    return public


def _marked_functions(path: str) -> list[Any]:
    if not (marked := list(dict.fromkeys(filter(is_marked, vars(import_source(path)).values())))):
        raise ConfigError(f"{path} has no function under @function_tool, from hpo.tools.")
    return marked


def _classes(path: str | None, list_name: str) -> Iterator[tuple[dict[str, Any], Any]]:
    """Yield the entries of verl's YAML file, each with the class that it names as `module.Class` or `file.py:Class`."""
    if path is None:
        return
    document = read_yaml(path)
    entries = document.get(list_name) if isinstance(document, dict) else None
    if not isinstance(entries, list) or not entries:
        raise ConfigError(f"{path} must hold a list called {list_name}.")
    for number, entry in enumerate(entries, 1):
        found = isinstance(entry, dict) and re.fullmatch(r"(.+)[.:](\w+)", str(entry.get("class_name")))
        if not found:
            raise ConfigError(f"{path}: entry {number} needs a class_name, such as my_module.MyClass.")
        if unknown := entry.keys() - {"class_name", "config", "tool_schema", "name"}:
            raise ConfigError(f"{path}: entry {number} has the unknown key {min(map(str, unknown))}.")
        yield entry, import_object(*found.groups())
