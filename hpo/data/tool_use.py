"""Tool schemas and earlier tool calls, in the form that chat templates expect."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from hpo.config.schema import DataConfig
from hpo.data.cells import stored_object
from hpo.data.json_rows import parse_cell
from hpo.errors import DataError
from hpo.syntax.built_in.hermes import Hermes

TOOLS_COLUMN = "tools"
DESCRIBED_INSTEAD = "The chat template takes no tools, so they are described in the system message."
Schema = dict[str, Any]


def reads_tools_column(config: DataConfig) -> bool:
    """Return whether the tools column holds schemas to show. It does not if it is the prompt or the ground truth."""
    return config.apply_chat_template and TOOLS_COLUMN not in (config.prompt_key, config.label_key)


def row_tools(fields: Mapping[str, Any]) -> list[Schema] | None:
    """Return the schemas in a row's tools column, or None if it holds something else, such as the names of tools."""
    value = fields.get(TOOLS_COLUMN)
    if isinstance(value, str) and value.lstrip("[ \t\r\n").startswith("{"):
        try:
            value = parse_cell(value)
        except ValueError as error:
            value = _as_pandas_prints(value, error)
    value = _decoded(value)
    if value is None or value == "":
        return []
    schemas = [_decoded(each) for each in value] if isinstance(value, list) else [value]
    if not any(isinstance(each, dict) for each in schemas) or (isinstance(value, dict) and not _name(value)):
        return None if schemas else []
    for number, schema in enumerate(schemas, 1):
        if not _name(schema):
            raise DataError(
                f"entry {number} of {TOOLS_COLUMN} must be a tool's schema with a name, not {schema!r:.60}."
            )
    return [_with_decoded(schema, "parameters") for schema in schemas]


def merged_tools(agents: Sequence[Schema], rows: Sequence[Schema]) -> list[Schema]:
    """Return the agent's schemas and then the row's. A row's schema replaces an agent's schema of the same name."""
    replacing = {_name(schema): schema for schema in rows}
    own = {_name(schema) for schema in agents}
    return [replacing.get(_name(each), each) for each in agents] + [each for each in rows if _name(each) not in own]


def describe_tools(schemas: Sequence[Schema], example: str = Hermes.example) -> str:
    """Return the tools and the way to call them as text, for a chat template that has no place for tools."""
    listed = "\n".join(json.dumps(schema.get("function", schema), ensure_ascii=False) for schema in schemas)
    return f"You have these tools:\n{listed}\nTo use one, write {example}"


def with_tools_described(
    messages: Sequence[dict[str, Any]], tools: Sequence[Any], example: str = Hermes.example
) -> list[dict[str, Any]]:
    """Return the messages with a description of the tools in their system message."""
    from transformers.utils import get_json_schema  # Imported late, so that reading rows needs no transformers.

    schemas = [get_json_schema(tool) if callable(tool) else tool for tool in tools]  # A template takes functions too.
    has_system = bool(messages) and messages[0]["role"] == "system"
    system = messages[0] if has_system else {"role": "system", "content": ""}
    own, added = system["content"], f"\n\n{describe_tools(schemas, example)}"
    content = [*own, {"type": "text", "text": added}] if isinstance(own, list) else f"{own}{added}".lstrip()
    return [system | {"content": content}, *messages[has_system:]]


def with_call_objects(message: dict[str, Any]) -> dict[str, Any]:
    """Return the message with tool call arguments as objects. Most templates would encode OpenAI's JSON text again."""
    if not isinstance(calls := _decoded(message.get("tool_calls")), list):
        return message
    return message | {"tool_calls": [_with_decoded(call, "arguments") for call in calls]}


def _as_pandas_prints(text: str, problem: ValueError) -> Any:
    try:
        return stored_object(f"{{'schemas': {text}}}", TOOLS_COLUMN)["schemas"]
    except DataError:
        raise DataError(f"{TOOLS_COLUMN} starts as schemas do, and is not valid JSON ({problem}).") from None


def _name(schema: Any) -> Any:
    function = schema.get("function", schema) if isinstance(schema, dict) else None
    return function.get("name") if isinstance(function, dict) and isinstance(function.get("name"), str) else None


def _with_decoded(entry: Any, key: str) -> Any:
    """Return a schema or a call with its function's `key` decoded from JSON. Text that is not an object is kept."""
    if not isinstance(entry, dict):
        return entry
    if isinstance(entry.get("function"), dict):
        return entry | {"function": _with_decoded(entry["function"], key)}
    value = {} if entry.get(key) == "" else _decoded(entry.get(key))
    return entry | {key: value} if isinstance(value, dict) else entry


def _decoded(value: Any) -> Any:
    try:
        return parse_cell(value) if isinstance(value, str) else value
    except (DataError, ValueError):
        return value
