"""Gemma 4's syntax: JSON with bare keys, and a token in place of each quote."""

import json
import re
from dataclasses import replace
from typing import Any

from hpo.syntax.syntax import Reply, Syntax, ToolCall, Tools, Unclosed, as_json, expect, register_syntax

_QUOTE = '<|"|>'
_PIECE = re.compile(
    r'<\|"\|>(?P<string>.*?)<\|"\|>|(?P<unclosed><\|"\|>)|(?P<end><tool_call\|>)'
    r'|(?<=[{,])\s*(?P<key>[^\s{}\[\],:<"][^{}\[\],:<"]*?)\s*(?=:)|(?P<none>\bNone\b)',
    re.DOTALL,
)


@register_syntax("gemma4")
class Gemma4(Syntax):
    in_template = call_start = r"<\|tool_call>"
    call_end = r"<tool_call\|>"
    reasoning_tags = ("<|channel>thought", "<channel|>")
    stop_tokens = ("<|tool_response>", "<turn|>")

    def read(self, text: str, start: int, tools: Tools) -> tuple[list[ToolCall], int]:
        head = expect(r"<\|tool_call>\s*call:([^\s{<]+)(?=\{)", text, start)
        pieces, place = [], head.end()
        for found in _PIECE.finditer(text, place):
            pieces.append(text[place : found.start()])
            if found["end"]:
                return [ToolCall(head[1], json.loads("".join(pieces)))], found.end()
            if found["unclosed"]:
                break
            pieces.append(as_json(found["key"] or found["string"]))
            place = found.end()
        raise Unclosed

    def write(self, call: ToolCall) -> str:
        return f"<|tool_call>call:{call.name}{_written(call.arguments)}<tool_call|>"

    def for_template(self, reply: Reply) -> Reply:
        # The template would put the text after the tools' results, and end the model's turn there.
        return replace(reply, content="", prose="")


def _written(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_written(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_written, value))}]"
    return f"{_QUOTE}{value}{_QUOTE}" if isinstance(value, str) else as_json(value)
