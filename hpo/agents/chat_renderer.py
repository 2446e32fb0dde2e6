"""The text of an episode's messages: structured for the template, with control tokens escaped, and with a prefill."""

import re
import secrets
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from hpo.agents.chat_log import Message
from hpo.agents.chat_text import ChatText
from hpo.agents.episode import Episode
from hpo.agents.escaping import Escaping
from hpo.agents.structured import structured, without_own_keys
from hpo.data.template_fields import REASONING_KEYS
from hpo.errors import ConfigError
from hpo.syntax import Reply

_OWN_FIELDS = {"tool_calls", *REASONING_KEYS}
_STAND_IN = secrets.token_hex(16)  # Marks a reply's place in a rendered chat. Random, so no other text has it.


class ChatRenderer:
    def __init__(self, episode: Episode, tools: Sequence[Any], allowed_tokens: Collection[str] = ()) -> None:
        assert episode.renderer is not None
        if not episode.renderer.uses_template:
            raise ConfigError("An agent that talks in messages needs data.apply_chat_template=true.")
        self._renderer, self._tools = episode.renderer, tools
        self._prompt, self._parsed = episode.prompt.messages, episode.chat_log.parsed
        controls, sampled_tokens = self._renderer.control_tokens, episode.chat_log.replies
        self._escaping = Escaping(controls, episode.prompt.messages, sampled_tokens, allowed_tokens)
        self._chat_text = ChatText(self._render, self._renderer.renders_messages_apart)

    def text_of(self, messages: Sequence[Message]) -> str:
        return self._chat_text.of(structured(messages, self._reply_of, self._renderer))

    def parse(self, reply: str) -> Reply:
        if reply not in self._parsed:
            self._parsed[reply] = self._renderer.syntax.parse(reply, self._tools)
        return self._parsed[reply]

    def record_reply(self, prefill: str, text: str, ids: Iterable[int]) -> str:
        """Note which control tokens a reply really has, and return its text as later renderings will have it."""
        return self._escaping.record_reply(prefill, text, ids) if self._renderer.escapes_control_tokens else text

    def text_after_reply(self, before: Sequence[Message], after: Sequence[Message], prefill: str = "") -> str | None:
        """Return what the template writes after a plain reply that stands between these messages, if it can."""

        def render(messages: list[Message]) -> str:
            text = self._render(structured(messages, self._reply_of, self._renderer))
            return text + missing_part(prefill, text)

        history = [*before, {"role": "assistant", "content": _STAND_IN}]
        try:
            text = render([*history, *after])
            # Some templates show a tool's output only after a message with `tool_calls`.
            if any(message["role"] == "tool" for message in after) and text == render(history):
                return None
        except Exception:  # A template is a program, and may refuse these roles in this order.
            return None
        _, found, rest = text.rpartition(_STAND_IN)
        return rest if found else None

    def _reply_of(self, message: Message) -> Reply | None:
        """Return the parts of an assistant's message, unless it is the prompt's or already has fields for them."""
        is_raw = isinstance(message.get("content"), str) and _OWN_FIELDS.isdisjoint(message)
        return self.parse(message["content"]) if is_raw and message not in self._prompt else None

    def _render(self, messages: list[Message]) -> str:
        if self._renderer.escapes_control_tokens:
            messages = self._escaping.applied_to(messages)
        return self._renderer.render([*map(without_own_keys, messages)], self._tools)


def missing_part(prefill: str, text: str) -> str:
    """Return the part of `prefill` that `text` does not already end with. Some templates add <think> themselves."""
    if not prefill:
        return ""
    end = text.rstrip()
    tag_ends = [found.end() for found in re.finditer(r"[>\]]", prefill)]
    for length in (len(prefill.rstrip()), *reversed(tag_ends)):
        opening = prefill[:length].lstrip()
        if not re.search(r"\w", opening) or not end.endswith(opening):  # The > of <|assistant|> is no match.
            continue
        if not (opening[0].isalnum() and end.removesuffix(opening)[-1:].isalnum()):  # Nor is the end of a word.
            rest = prefill[length:]
            for space in text[len(end) :]:
                rest = rest.removeprefix(space)
            return rest
    return prefill
