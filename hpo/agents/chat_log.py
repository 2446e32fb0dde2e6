"""What the chats of one episode have said and shown so far."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from hpo.syntax import Reply

Message = dict[str, Any]


@dataclass
class ChatLog:
    """An episode's chat history. The episode owns it, because an agent may build a new `Chat` for each turn."""

    # Maps each reply's content to the control tokens that it really contains. Any others in it are plain text.
    replies: dict[str, Collection[str]] = field(default_factory=dict)
    parsed: dict[str, Reply] = field(default_factory=dict)  # Likewise, its parts.
    shown: list[Message] = field(default_factory=list)  # Copies of the last turn's messages, its reply included.
    ending: str = ""  # The special token that ended the last reply, if any.
    turn: int = 0  # The last turn's number in the episode, counted from 1.
    _opening: list[Message] = field(default_factory=list)  # The first turn's messages, without its reply.
    _originals: list[Message] = field(default_factory=list)

    def record(self, messages: Sequence[Message], ending: str, turn: int) -> None:
        self.shown, self._originals = [dict(each) for each in messages], list(messages)
        self.ending, self.turn, self._opening = ending, turn, self._opening or self.shown[:-1]

    def new_among(self, messages: Sequence[Message]) -> Sequence[Message]:
        """Return the messages added since the last reply, even if the agent has edited earlier ones."""
        own = [place for place, each in enumerate(messages) if each is self._originals[-1]]
        replies = own or [place for place, each in enumerate(messages) if each["role"] == "assistant"]
        later = messages[replies[-1] + 1 :] if replies else messages
        if own or (replies and messages[replies[-1]] == self.shown[-1]):
            return later
        later = [each for each in later if each not in self._opening]  # A repeated opening is not an observation.
        if unseen := [each for each in later if each not in self.shown]:
            return unseen
        # A new observation may equal an earlier one, such as "Try again.", so tell them apart by identity.
        return [last for last in later[-1:] if not any(last is each for each in self._originals)]
