"""Deciding which spellings in a chat's messages are control tokens, and which are only text."""

import json
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from hpo.agents.chat_log import Message
from hpo.agents.structured import WRITTEN_AS
from hpo.data.control_tokens import ControlTokens
from hpo.data.template_fields import call_field
from hpo.data.tool_use import with_call_objects
from hpo.syntax import ToolCall


@dataclass(frozen=True)
class Escaping:
    """An escaping policy: the prompt keeps its control tokens, a reply keeps the sampled ones, and the rest is text."""

    controls: ControlTokens
    prompt: Sequence[Message]
    replies: dict[str, Collection[str]]  # The episode's `ChatLog.replies`.
    allowed: Collection[str]  # Spellings that count as control tokens in any message.

    def record_reply(self, prefill: str, text: str, ids: Iterable[int]) -> str:
        """Record a reply's control tokens and return it escaped. A token spelt out letter by letter stays text."""
        real = self.replies.setdefault(prefill + text, self.controls.among(ids) | self.controls.spelt_in(prefill))
        return self.controls.escape(text, {*self.allowed, *real})

    def applied_to(self, messages: Iterable[Message]) -> list[Message]:
        result, is_opening = [], True
        for message in messages:
            if message in self.prompt:
                result.append(message)
            else:
                is_opening &= message.get("role") in ("system", "user")
                result.append(self._escaped(message, is_opening))
        return result

    def _escaped(self, message: Message, is_opening: bool) -> Message:
        content, allowed = message.get("content"), self.allowed
        if WRITTEN_AS in message:  # The template writes the markup, so any in an argument is only text.
            tokens = {*allowed, *self._tokens_of_assistant(message[WRITTEN_AS])}
            calls = {"tool_calls": [*map(self._escaped_call, message["tool_calls"])]} if "tool_calls" in message else {}
            return self.controls.escape(message, tokens) | calls
        if message.get("role") == "assistant":
            allowed = {*allowed, *self._tokens_of_assistant(content)}
        # JSON escapes can hide a token's spelling, so a tool call's arguments are decoded before they are checked.
        decoded = with_call_objects(message)
        if (escaped := self.controls.escape(decoded, allowed)) == decoded:
            return message
        if is_opening and isinstance(content, str):  # An agent may have added to a message of the prompt.
            for own in (each.get("content") or "" for each in self.prompt):
                if isinstance(own, str) and own in content and self.controls.spelt_in(own):
                    return escaped | {"content": own.join(self.controls.escape(content.split(own, 1), allowed))}
        return escaped

    def _escaped_call(self, call: Message) -> Message:
        name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
        return call_field(ToolCall(*self.controls.escape((name, arguments), self.allowed)), call["id"])

    def _tokens_of_assistant(self, content: object) -> Collection[str]:
        if isinstance(content, str) and content:
            if content in self.replies:
                return self.replies[content]
            for reply, tokens in self.replies.items():
                if content in reply:  # The agent has shortened this reply, for example by dropping the reasoning.
                    return tokens
        return self.controls.unflagged  # The agent wrote this message, and may need reasoning and tool-call markup.
