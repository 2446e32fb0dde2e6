"""DeepSeek's three syntaxes."""
# ruff: noqa: RUF001 (DeepSeek's tokens have full-width bars)

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hpo.syntax.syntax import Reply, Syntax, ToolCall, Tools, as_json, expect, json_at, register_syntax
from hpo.syntax.tagged import TaggedSyntax, as_text

_END_OF_TURN = "<｜end▁of▁sentence｜>"
_OPEN, _CLOSE = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
_BEGIN, _SEPARATOR, _END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
_DSML, _DSML_END = "<｜DSML｜ ?", "</｜DSML｜ ?"


@register_syntax("deepseek_v31")
class DeepSeekV31(Syntax):
    in_template = rf"(?s)\A(?!.*{_SEPARATOR}.*```json).*{_SEPARATOR}"
    call_start, call_end = rf"(?:{_OPEN}\s*)?{_BEGIN}", rf"{_END}(?:\s*{_CLOSE})?"
    history_ends = (_END_OF_TURN,)

    def read(self, text: str, start: int, tools: Tools) -> tuple[list[ToolCall], int]:
        names = rf"function{_SEPARATOR}(?P<fenced>[^\s<]+)\s*```(?:json)?|(?P<name>[^\s<]+){_SEPARATOR}"
        head = expect(rf"{self.call_start}\s*(?:{names})", text, start)
        arguments, end = json_at(text, head.end())
        tail = expect(rf"\s*{'```' if head['fenced'] else ''}\s*{self.call_end}", text, end)
        return [ToolCall(head["fenced"] or head["name"], arguments)], tail.end()

    def write(self, call: ToolCall) -> str:
        return f"{_OPEN}{_BEGIN}{call.name}{_SEPARATOR}{as_json(call.arguments)}{_END}{_CLOSE}"

    def for_template(self, reply: Reply) -> Reply:
        return replace(reply, prose=reply.content)  # The templates mean to drop reasoning, and miss it before a call.


@register_syntax("deepseek_v3")
class DeepSeekV3(DeepSeekV31):
    """V3 and R1, whose arguments are fenced."""

    in_template = f"(?s){_SEPARATOR}.*```json"

    def write(self, call: ToolCall) -> str:
        return f"{_OPEN}{_BEGIN}function{_SEPARATOR}{call.name}\n```json\n{as_json(call.arguments)}\n```{_END}{_CLOSE}"


@register_syntax("deepseek_v4")
class Dsml(TaggedSyntax):
    """V3.2 and V4, in which each argument says whether it is a string."""

    in_template = "｜DSML｜"
    call_start = rf"(?:{_DSML}\w*calls>\s*)?{_DSML}invoke"
    call_end = tail = rf"{_DSML_END}invoke>(?:\s*{_DSML_END}\w*calls>)?"
    head = rf'{call_start} name="(?P<name>[^"]+)">'
    argument_start = rf'{_DSML}parameter name="(?P<key>[^"]+)" string="(?P<string>true|false)">'
    argument_end = f"{_DSML_END}parameter>"
    history_ends = (_END_OF_TURN,)

    def value(self, text: str, opening: re.Match[str], schemas: Mapping[str, Any]) -> Any:
        return text if opening["string"] == "true" else json.loads(text)

    def write(self, call: ToolCall) -> str:
        listed = "".join(
            f'<｜DSML｜parameter name="{key}" string="{as_json(isinstance(each, str))}">{as_text(each)}'
            "</｜DSML｜parameter>\n"
            for key, each in call.arguments.items()
        )
        invoke = f'<｜DSML｜invoke name="{call.name}">\n{listed}</｜DSML｜invoke>'
        return f"<｜DSML｜tool_calls>\n{invoke}\n</｜DSML｜tool_calls>"
