"""Giving a chat template the model's replies as structured messages, as far as it has fields for their parts."""

from collections.abc import Callable, Sequence
from typing import Any

from hpo.agents.chat_log import Message
from hpo.data.rendering import PromptRenderer
from hpo.data.template_fields import call_field
from hpo.data.tool_use import DESCRIBED_INSTEAD
from hpo.errors import ConfigError
from hpo.syntax import Reply, ToolCall
from hpo.syntax.choosing import AUTO, FORMAT_KEY

# Keys that only hpo reads. No template sees them.
WRITTEN_AS = "hpo_written_as"  # In a structured reply, the text that it was made from.
CALL_NUMBER = "hpo_call_number"  # In a tool's message, the call that it answers. By default they come in order.


def structured(
    messages: Sequence[Message], reply_of: Callable[[Message], Reply | None], renderer: PromptRenderer
) -> list[Message]:
    """Return the messages for the template. Those for which `reply_of` gives None stay as they are."""
    result: list[Message] = []
    reply, start, has_calls, is_merging = None, 0, False, False
    for place, message in enumerate(messages):
        role = message.get("role")
        if role == "assistant":
            reply, start = reply_of(message), place
            is_answered = place + 1 < len(messages) and messages[place + 1].get("role") == "tool"
            message = _as_fields(message, reply, place, is_answered, renderer) if reply else message
            has_calls = "tool_calls" in message
            if reply and not (message["content"] or has_calls or renderer.fields.takes_empty_reply):
                message = message | {"content": " "}
        elif role == "tool" and reply:
            number, message = message.get(CALL_NUMBER, place - start - 1), without_own_keys(message)
            if has_calls and number < len(reply.calls) and isinstance(call := reply.calls[number], ToolCall):
                message = {"name": call.name, **message, "tool_call_id": _call_id(start, number)}
            elif not (has_calls or renderer.fields.shows_bare_results):
                message = {
                    "role": "user",
                    "content": _joined("<tool_response>\n", message["content"], "\n</tool_response>"),
                }
        # The templates that have no place for a tool's result also insist that the roles alternate.
        if is_merging and message.get("role") == "user":
            result[-1] = result[-1] | {"content": _joined(result[-1]["content"], "\n", message["content"])}
        else:
            result.append(message)
        is_merging = role == "tool" and message.get("role") == "user"
    return result


def check_syntax(renderer: PromptRenderer) -> list[str]:
    """Raise if the template asks for calls that hpo cannot read. Return what else users should know of its tools."""
    remarks = [] if renderer.takes_tools else [DESCRIBED_INSTEAD]
    if not renderer.fields.has_other_syntax:
        return remarks
    if renderer.tool_format == AUTO:
        raise ConfigError(
            "The chat template writes tool calls in a syntax that hpo does not know. Register one with "
            f"hpo.syntax.register_syntax or, if your prompt asks for a known one, name that in {FORMAT_KEY}."
        )
    conflict = f"The chat template writes tool calls in another syntax than {FORMAT_KEY}={renderer.tool_format} reads."
    return [*remarks, f"{conflict} Unless your prompt asks for that one, set it to auto."]


def without_own_keys(message: Message) -> Message:
    if WRITTEN_AS not in message and CALL_NUMBER not in message:
        return message
    return {key: value for key, value in message.items() if key not in (WRITTEN_AS, CALL_NUMBER)}


def _as_fields(message: Message, reply: Reply, place: int, is_answered: bool, renderer: PromptRenderer) -> Message:
    if reply.content == reply.text or reply.is_open:  # The model may have meant open reasoning as its answer.
        return message
    fields, syntax, text = renderer.fields, renderer.syntax, reply.text
    added: dict[str, Any] = {}
    # A call that no tool answers is an environment's action, which a template would rewrite for no reason.
    if reply.valid_calls and fields.shows_calls and (is_answered or syntax.needs_fields):
        reply = syntax.for_template(reply)
        numbered = ((number, call) for number, call in enumerate(reply.calls) if isinstance(call, ToolCall))
        added["tool_calls"] = [call_field(call, _call_id(place, number)) for number, call in numbered]
    elif not (fields.reasoning_key or syntax.needs_fields):
        return message
    elif reply.valid_calls:
        reply = syntax.parse(text, reads_calls=False)
    if fields.reasoning_key and reply.reasoning:
        added[fields.reasoning_key] = reply.reasoning
    return message | {"content": reply.content if fields.reasoning_key else reply.prose, **added, WRITTEN_AS: text}


def _call_id(place: int, number: int) -> str:
    """Return an id of nine letters and digits, as Mistral demands. A random one would differ within a group."""
    return f"c{place % 100_000:05}{number % 1000:03}"


def _joined(*contents: Any) -> Any:
    if all(isinstance(each, str) for each in contents):
        return "".join(contents)
    return [part for each in contents for part in ([{"type": "text", "text": each}] if isinstance(each, str) else each)]
