"""Which fields of an assistant's message a chat template renders. That is found by trying them."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from hpo.data.message_parts import Message
from hpo.syntax import Syntax, ToolCall
from hpo.syntax.syntax import as_json

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_CALL = ToolCall("probe", {"place": "Probed value"})
_PARAMETERS = {"type": "object", "properties": {"place": {"type": "string", "description": "A place."}}}
_TOOLS = [{"type": "function", "function": {"name": _CALL.name, "description": "Probe.", "parameters": _PARAMETERS}}]


def call_field(call: ToolCall, call_id: str) -> dict[str, Any]:
    """Return an entry of `tool_calls` in OpenAI's form."""
    return {"id": call_id, "type": "function", "function": {"name": call.name, "arguments": as_json(call.arguments)}}


@dataclass(frozen=True)
class TemplateFields:
    reasoning_key: str | None  # None if reasoning can only stay in the content.
    shows_calls: bool  # Whether it renders `tool_calls`, in the syntax that is in use.
    has_other_syntax: bool  # Whether it renders them in another.
    shows_bare_results: bool  # Whether it renders a tool's message after a reply without `tool_calls`.
    hides_results: bool  # Whether it accepts a tool's message, and never renders it.
    shows_late_system: bool  # Whether it renders a system message that does not come first.
    takes_empty_reply: bool

    @classmethod
    def of(cls, render: Callable[..., str], syntax: Syntax) -> "TemplateFields":
        def shown(reply: Message, has_result: bool = True, *more: Message) -> str:
            result = {"role": "tool", "content": "Probed result", "tool_call_id": "call00000", "name": _CALL.name}
            talk = [{"role": "user", "content": "Probed question"}, {"role": "assistant", **reply}]
            with suppress(Exception):  # A template is a program, and may refuse these messages.
                text = render([*talk, *[result] * has_result, *more], _TOOLS, add_generation_prompt=has_result)
                return text if more else text.rpartition("Probed question")[2]
            return ""

        plain, calling = {"content": "Yes."}, {"content": "", "tool_calls": [call_field(_CALL, "call00000")]}
        keys = (
            key
            for key in REASONING_KEYS
            if "Probed thought"
            in shown(calling | {key: "Probed thought"}) + shown(plain | {key: "Probed thought"}, False)
        )
        called, bare = shown(calling), shown(plain)
        is_read = _holds_the_call(syntax, called)
        return cls(
            reasoning_key=next(keys, None),
            shows_calls=is_read and "Probed result" in called,
            has_other_syntax="Probed value" in called and not is_read,
            shows_bare_results="Probed result" in bare,
            hides_results=bool(called or bare) and "Probed result" not in called + bare,
            shows_late_system="Probed rule" in shown(plain, False, {"role": "system", "content": "Probed rule"}),
            takes_empty_reply=bool(shown({"content": ""}, False, {"role": "user", "content": "?"})),
        )


def _holds_the_call(syntax: Syntax, text: str) -> bool:
    """Return whether some part of the text reads as the call. Where the template starts the reply is not known."""
    value = text.find("Probed value")
    ends = [len(text), *(text.find(token, value) for token in (*syntax.turn_ends, "Probed result"))]
    pieces = (text[start:end] for start in range(value, -1, -1) for end in ends if end > value)
    return any(syntax.parse(piece, _TOOLS).valid_calls == [_CALL] for piece in pieces)
