"""The syntax of Qwen3-Coder, and of Qwen3.5 and later."""

import re
from collections.abc import Mapping
from typing import Any

from hpo.syntax.syntax import ToolCall, register_syntax
from hpo.syntax.tagged import TaggedSyntax, as_text


@register_syntax("qwen3_coder")
class QwenXml(TaggedSyntax):
    in_template = "<function="
    call_start, call_end = "<tool_call>", "</tool_call>"
    head, tail = r"<tool_call>\s*<function=(?P<name>[^\s<>]+)>", r"</function>\s*</tool_call>"
    argument_start, argument_end = r"<parameter=(?P<key>[^<>\n]+)>", "</parameter>"

    def value(self, text: str, opening: re.Match[str], schemas: Mapping[str, Any]) -> Any:
        return super().value(text.removeprefix("\n").removesuffix("\n"), opening, schemas)

    def write(self, call: ToolCall) -> str:
        listed = "".join(f"<parameter={key}>\n{as_text(each)}\n</parameter>\n" for key, each in call.arguments.items())
        return f"<tool_call>\n<function={call.name}>\n{listed}</function>\n</tool_call>"
