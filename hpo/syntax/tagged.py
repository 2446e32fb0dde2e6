"""The syntaxes in which each argument has a tag of its own, and a string is written without quotes."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from hpo.syntax.syntax import Syntax, ToolCall, Tools, Unclosed, as_json, expect

_JSON_KINDS = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
}


class TaggedSyntax(Syntax):
    """These attributes are patterns. `head` has the group `name`, and `argument_start` the group `key`."""

    head: str
    argument_start: str
    argument_end: str
    tail: str

    def read(self, text: str, start: int, tools: Tools) -> tuple[list[ToolCall], int]:
        head, arguments = expect(self.head, text, start), {}
        place, schemas = head.end(), _properties(tools, head["name"])
        while not (tail := re.compile(rf"\s*{self.tail}").match(text, place)):
            opening = expect(rf"\s*{self.argument_start}", text, place)
            closing = self._end_of_value(text, opening.end())
            arguments[opening["key"]] = self.value(text[opening.end() : closing.start()], opening, schemas)
            place = closing.end()
        return [ToolCall(head["name"], arguments)], tail.end()

    def value(self, text: str, opening: re.Match[str], schemas: Mapping[str, Any]) -> Any:
        """Return the value in the type that its schema asks for. One that does not fit stays text."""
        kinds = _kinds(schemas.get(opening["key"]))
        if kinds == {"string"}:
            return text
        value = _literal(text)
        kind = _JSON_KINDS.get(type(value))
        fits = not kinds or kind in kinds or (kind == "integer" and "number" in kinds)
        return value if kind and fits else text

    def _end_of_value(self, text: str, start: int) -> re.Match[str]:
        """Find the first closing tag that the rest of a call follows. A whole call inside the value is passed over."""
        follower = rf"\s*(?:{self.argument_start}|{self.tail})"
        inner = rf"{self.head}(?={follower})"
        marks = f"(?P<end>{self.argument_end})(?={follower})|(?P<inner>{inner})|(?P<inner_end>{self.call_end})"
        depth = 0
        for found in re.compile(re.sub(r"\?P<(name|key|string)>", "?:", marks)).finditer(text, start):
            if found["end"] and not depth:
                return found
            depth = max(depth + bool(found["inner"]) - bool(found["inner_end"]), 0)
        raise Unclosed


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else as_json(value)


def _properties(tools: Tools, name: str) -> Mapping[str, Any]:
    for function in (tool.get("function", tool) for tool in tools if isinstance(tool, Mapping)):
        if function.get("name") == name and isinstance(parameters := function.get("parameters"), Mapping):
            return found if isinstance(found := parameters.get("properties"), Mapping) else {}
    return {}


def _kinds(schema: Any) -> set[str]:
    """Return the JSON types that a schema allows, or none if it does not say."""
    if not isinstance(schema, Mapping):
        return set()
    if isinstance(choices := schema.get("anyOf") or schema.get("oneOf"), list):
        each = [_kinds(choice) for choice in choices]
        return set().union(*each) if all(each) else set()
    own = schema.get("type") or [_JSON_KINDS.get(type(each), "string") for each in _as_list(schema.get("enum", []))]
    kinds = {*map(str, _as_list(own)), *["null"] * bool(own and schema.get("nullable"))}
    return kinds if kinds <= {"string", *_JSON_KINDS.values()} else set()


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _literal(text: str) -> Any:
    """Read JSON, or a value as Python prints it, which is how some templates show earlier calls."""
    with suppress(ValueError):
        json.dumps(value := json.loads(text), allow_nan=False)
        return value
    if re.match(r"\s*(True|False|None|[\[{])", text):
        with suppress(MemoryError, SyntaxError, TypeError, ValueError):
            return json.loads(json.dumps(ast.literal_eval(text.strip())))
    return text
