"""Llama 3's syntax."""

from hpo.syntax.syntax import Syntax, ToolCall, Tools, as_json, call_from_json, expect, json_at, register_syntax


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
        return [call_from_json(value)], expect(r"\s*\Z", text, end).end()

    def write(self, call: ToolCall) -> str:
        return as_json({"name": call.name, "parameters": call.arguments})
