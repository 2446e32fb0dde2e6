"""The syntaxes in which a call is JSON: Hermes' (also Qwen2.5's and Qwen3's), Llama 3's and Mistral's."""

import json
import re
from typing import Any

from hpo.syntax.syntax import Syntax, ToolCall, Tools, as_json, expect, json_at, register_syntax


def _call(value: Any) -> ToolCall:
    if not isinstance(value, dict):
        raise ValueError("A call is an object.")
    arguments = value.get("arguments") or value.get("parameters") or {}
    return ToolCall(value.get("name", ""), json.loads(arguments) if isinstance(arguments, str) else arguments)


@register_syntax("hermes")
class Hermes(Syntax):
    in_template = "<tool_call>"
    call_start, call_end = "<tool_call>", "</tool_call>"
    example = '<tool_call>{"name": ..., "arguments": {...}}</tool_call>'
    advice = 'a call is JSON, as in {"name": "...", "arguments": {...}}.'

    def read(self, text: str, start: int, tools: Tools) -> tuple[list[ToolCall], int]:
        value, end = json_at(text, start + len(self.call_start))
        return [_call(value)], expect(r"\s*</tool_call>", text, end).end()

    def write(self, call: ToolCall) -> str:
        return f"<tool_call>{as_json(call._asdict())}</tool_call>"


@register_syntax("llama3")
class Llama3(Syntax):
    """The whole reply is one call. Other JSON, such as {"name": "Ann", "age": 3}, is an answer."""

    in_template = r"<\|start_header_id\|>ipython"
    call_start = (
        r'<\|python_tag\|>|\A\s*\{\s*(?:"type":\s*"function",\s*)?"name":\s*"[^"]*",\s*"(?:parameters|arguments)"'
    )
    stop_tokens = ("<|eom_id|>", "<|eot_id|>")

    def read(self, text: str, start: int, tools: Tools) -> tuple[list[ToolCall], int]:
        value, end = json_at(text, expect(r"(?:<\|python_tag\|>)?", text, start).end())
        return [_call(value)], expect(r"\s*\Z", text, end).end()

    def write(self, call: ToolCall) -> str:
        return as_json({"name": call.name, "parameters": call.arguments})


@register_syntax("mistral")
class Mistral(Syntax):
    """Tokenizers from v11 on name each call before [ARGS]. Earlier ones have a JSON list of calls."""

    in_template = call_start = r"\[TOOL_CALLS\]"
    reasoning_tags = ("[THINK]", "[/THINK]")
    history_ends = ("</s>",)

    def read(self, text: str, start: int, tools: Tools) -> tuple[list[ToolCall], int]:
        start = expect(self.call_start, text, start).end()
        if named := re.compile(r"\s*([^\s\[]+)(?:\[CALL_ID\]\w+)?\[ARGS\]").match(text, start):
            arguments, end = json_at(text, named.end())
            return [ToolCall(named[1], arguments)], end
        listed, end = json_at(text, start)
        if not (isinstance(listed, list) and listed):
            raise ValueError("Expected a list of calls.")
        return [_call(each) for each in listed], end

    def write(self, call: ToolCall) -> str:
        return f"[TOOL_CALLS]{call.name}[ARGS]{as_json(call.arguments)}"
