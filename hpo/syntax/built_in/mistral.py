"""Mistral's syntax."""

import re

from hpo.syntax.syntax import Syntax, ToolCall, Tools, as_json, call_from_json, expect, json_at, register_syntax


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
        return [call_from_json(each) for each in listed], end

    def write(self, call: ToolCall) -> str:
        return f"[TOOL_CALLS]{call.name}[ARGS]{as_json(call.arguments)}"
