"""Hermes' syntax, which Qwen2.5 and Qwen3 have too. A template with no other's markup gets it."""

from hpo.syntax.syntax import Syntax, ToolCall, Tools, as_json, call_from_json, expect, json_at, register_syntax


@register_syntax("hermes")
class Hermes(Syntax):
    call_start, call_end = "<tool_call>", "</tool_call>"
    example = '<tool_call>{"name": ..., "arguments": {...}}</tool_call>'
    advice = 'a call is JSON, as in {"name": "...", "arguments": {...}}.'

    def read(self, text: str, start: int, tools: Tools) -> tuple[list[ToolCall], int]:
        value, end = json_at(text, start + len(self.call_start))
        return [call_from_json(value)], expect(r"\s*</tool_call>", text, end).end()

    def write(self, call: ToolCall) -> str:
        return f"<tool_call>{as_json(call._asdict())}</tool_call>"
