"""A Python function as a tool."""

import inspect
import json
from collections.abc import Callable, Mapping
from typing import Any

from hpo.tools.base_tool import BaseTool
from hpo.tools.calls import ToolError
from hpo.tools.schemas import OpenAIFunctionToolSchema

_JSON_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "array": (list,),
    "object": (dict,),
}


_MARK = "hpo_tool"


def function_tool(name: Any = None, *, schema: Mapping[str, Any] | None = None) -> Any:
    """Mark a function, or a method of an `Environment`, as a tool. It may be given another name, or a whole schema."""

    def mark(function: Any) -> Any:
        setattr(function, _MARK, (None if callable(name) else name, schema))
        return function

    return mark(name) if callable(name) else mark


def is_marked(candidate: Any) -> bool:
    return inspect.isroutine(candidate) and hasattr(candidate, _MARK)


class FunctionTool(BaseTool):
    """A tool that wraps a function. Its schema comes from the type hints and from the docstring's `Args:` list."""

    def __init__(self, function: Callable[..., Any]) -> None:
        from transformers.utils import get_json_schema  # Late, since a file of tools may be imported without it.

        name, given = getattr(function, _MARK, (None, None))
        schema = given or get_json_schema(function)
        renamed = {**schema, "function": {**schema["function"], "name": name}} if name else schema
        super().__init__({}, OpenAIFunctionToolSchema(renamed))
        self.function = function

    def checked(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments, or raise `ToolError` if they do not fit, so that a model's mistake crashes nothing."""
        try:
            inspect.signature(self.function).bind(**arguments)
        except TypeError as error:
            raise ToolError(f"{error}.") from None
        for name, value in arguments.items():
            wanted = self.tool_schema["function"].get("parameters", {}).get("properties", {}).get(name, {})
            kinds = wanted["type"] if isinstance(wanted.get("type"), list) else [wanted.get("type")]
            if value is None and wanted.get("nullable"):
                continue
            if all(kind in _JSON_TYPES and type(value) not in _JSON_TYPES[kind] for kind in kinds):
                raise ToolError(f"{name} must be of type {' or '.join(kinds)}.")
            if value not in wanted.get("enum", [value]):
                raise ToolError(f"{name} must be one of {json.dumps(wanted['enum'])}.")
        return arguments

    def reply_and_reward(self, result: Any) -> tuple[Any, float | None]:
        """Read what the function returned. Under `@function_tool`, that may be (reply, reward, metrics)."""
        has_parts = is_marked(self.function) and isinstance(result, tuple) and len(result) in (1, 2, 3)
        reply, reward, *_ = (*result, None) if has_parts else (result, None)
        return reply, reward

    @staticmethod
    def as_text(result: Any) -> str:
        return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
