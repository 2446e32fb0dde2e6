"""Recognising the model's own replies in the history that a client sends back."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

from hpo.agents.chat_log import Message
from hpo.agents.episode import Episode
from hpo.agents.http.request import ClientMessage, ImageUrl
from hpo.agents.observed_images import read_images
from hpo.agents.splicing import Sampled
from hpo.agents.structured import CALL_NUMBER
from hpo.syntax import Reply, Syntax, ToolCall


class OwnReply(NamedTuple):
    sent: ClientMessage
    reply: Reply
    sampled: Sampled
    system: ClientMessage | None  # The system message of its request.


@dataclass
class Node:
    """One history, in the tree of all that an episode's requests have had. A handoff may change its system message."""

    children: dict[tuple[Any, ...], "Node"] = field(default_factory=dict)
    replies: list[OwnReply] = field(default_factory=list)  # Those that the client would see as its last message.
    is_answered: bool = False

    def child(self, key: tuple[Any, ...]) -> "Node":
        if key not in self.children:
            self.children[key] = Node()
        return self.children[key]


class Thread(NamedTuple):
    node: Node
    messages: list[Message]  # As a `Chat` has them: an assistant's content is the text that the model wrote.
    sampled: dict[int, Sampled]  # The model's own replies, by their places among the messages.
    system: ClientMessage | None


class History:
    def __init__(self, episode: Episode) -> None:
        assert episode.renderer is not None
        self._episode, self._renderer, self._root = episode, episode.renderer, Node()
        self._by_call_id: dict[str, OwnReply] = {}  # These are recognised even in a history that has been cut.
        # Clients send everything again with each request. One copy is kept, and its images are read once.
        self._known: dict[ClientMessage, tuple[ClientMessage, tuple[Any, ...]]] = {}
        self._with_images: dict[ClientMessage, Message] = {}

    async def read(self, messages: Iterable[ClientMessage]) -> list[ClientMessage]:
        """Read the messages' images, and return the copies of the messages that are kept."""
        kept = []
        for message in messages:
            if message not in self._known:
                if message.has_images:
                    read = [{"role": message.role, "content": [*map(self._as_part, message.parts)]}]
                    await read_images(self._episode, read)
                    self._with_images[message] = read[0]
                self._known[message] = message, message.normalised()
            kept.append(self._known[message][0])
        return kept

    def thread(self, messages: Sequence[ClientMessage]) -> Thread:
        """Return the chat that messages from `read` stand for, with what the client has dropped put back."""
        node, chat, sampled, call_numbers = self._root, list[Message](), {}, dict[str, int]()
        system = messages[0] if messages[0].role == "system" else None
        for place, message in enumerate(_with_results_in_order(messages)):
            node = node if system and not place else node.child(self._known[message][1])
            shown = self._with_images.get(message) or {"role": message.role, "content": message.text}
            if message.role == "assistant":
                if own := self._own_reply(message, node, system):
                    sampled[place] = own.sampled
                reply = own.reply if own else _as_reply(message, self._renderer.syntax)
                if own or message.reasoning or message.calls:
                    self._episode.chat_log.parsed[reply.text] = reply
                valid = (number for number, call in enumerate(reply.calls) if isinstance(call, ToolCall))
                call_numbers = {call.id: number for call, number in zip(message.calls, valid, strict=True)}
                shown["content"] = reply.text
            elif message.role == "tool" and message.call_id and message.call_id in call_numbers:
                shown = shown | {CALL_NUMBER: call_numbers[message.call_id]}
            elif message.role == "system" and place and not self._renderer.fields.shows_late_system:
                shown = shown | {"role": "user"}
            chat.append(shown)
        return Thread(node, chat, sampled, system)

    def add(self, thread: Thread, sent: ClientMessage, reply: Reply, sampled: Sampled) -> None:
        own = OwnReply(sent, reply, sampled, thread.system)
        thread.node.child(sent.normalised()).replies.append(own)
        thread.node.is_answered = True
        self._by_call_id |= {call.id: own for call in sent.calls}

    def _own_reply(self, message: ClientMessage, node: Node, system: ClientMessage | None) -> OwnReply | None:
        """Return the reply that the message stands for. Of several that look alike, that is the latest."""
        candidates = sorted(node.replies, key=lambda own: own.system == system)
        named = self._by_call_id.get(message.calls[0].id) if message.calls else None
        if named and (named in node.replies or named.sent.normalised() == self._known[message][1]):
            candidates.append(named)
        return next((own for own in candidates[::-1] if message.reasoning.strip() in ("", own.sent.reasoning)), None)

    def _as_part(self, part: str | ImageUrl) -> dict[str, Any]:
        if isinstance(part, str):
            return {"type": "text", "text": part}
        # An image of the row keeps the size that the row gives it.
        of_row = (picture for picture in self._episode.prompt.images if picture.data_url() == part.url)
        return {"type": "image", "image": next(of_row, part.url)}


def _with_results_in_order(messages: Sequence[ClientMessage]) -> Iterator[ClientMessage]:
    """Put tools' results in the order of their calls, since most templates show no ids."""
    numbers: dict[str, int] = {}
    for are_results, run in groupby(messages, key=lambda message: message.role == "tool"):
        listed = [*run]
        yield from sorted(listed, key=lambda each: numbers.get(each.call_id, len(numbers))) if are_results else listed
        numbers = {call.id: number for number, call in enumerate(listed[-1].calls)}


def _as_reply(message: ClientMessage, syntax: Syntax) -> Reply:
    """Return an assistant's message that the model did not write, such as an example, as if it had."""
    calls = [ToolCall(call.name, json.loads(call.arguments)) for call in message.calls]
    opening, closing = syntax.reasoning_tags
    prose = f"{opening}\n{message.reasoning}\n{closing}{message.text}" if message.reasoning else message.text
    text = "\n".join(filter(None, [prose, *map(syntax.write, calls)]))
    return Reply(text, prose, message.text, message.reasoning, tuple(calls))
