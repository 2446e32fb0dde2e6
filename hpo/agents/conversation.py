"""An agent's two ways to talk in text: a raw transcript, and a chat."""

import copy
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from hpo.agents.chat_log import Message
from hpo.agents.chat_renderer import ChatRenderer, missing_part
from hpo.agents.episode import Episode
from hpo.agents.observed_images import read_images
from hpo.agents.splicing import Sampled, Splicer, encode_after, reply_and_ending
from hpo.syntax import Reply


class Transcript:
    """A raw-text context. Each added text is tokenised by itself, with no chat template and no added special tokens."""

    def __init__(self, episode: Episode, text: str | None = None) -> None:
        """Start the transcript with `text`, or by default with the row's prompt."""
        assert episode.renderer is not None
        self._episode, self._renderer = episode, episode.renderer
        # Text is tokenised lazily, so that `reply` can first check that it may fit.
        self._ids, self._opening, self._added = episode.prompt.token_ids, text, list[str]()

    @property
    def ids(self) -> np.ndarray:
        if self._opening is not None:
            self._ids, self._opening = self._renderer.encode_texts([self._opening])[0], None
        if self._added:
            self.ids = np.concatenate([self._ids, *(encode_after(self._episode, text) for text in self._added)])
        return self._ids

    @ids.setter
    def ids(self, ids: np.ndarray) -> None:
        self._ids, self._opening, self._added = ids, None, []

    def add(self, text: str) -> None:
        if not isinstance(text, str):
            raise TypeError(f"A transcript takes text, not {text!r:.200}")
        self._added.append(text)

    async def reply(self, **changes: Any) -> str:
        rows = self._episode.trajectory.rows
        is_observed = self._opening is None and bool(rows) and rows[-1].is_prefix_of(self._ids)
        self._episode.check_room("".join([self._opening or "", *self._added]), is_observed)
        generation = await self._episode.generate(self.ids, **changes)
        self.ids = np.concatenate([self.ids, generation.token_ids])
        return reply_and_ending(self._episode, generation)[0]


class Chat:
    """Messages, rendered by the model's chat template. Edit `messages` freely between replies.

    While each rendering extends the previous one, the episode stays one training row. Otherwise the next turn starts a
    new row. A control token written in a message stays plain text, unless it is in the prompt or was sampled. A content
    may be a list of parts, such as {"type": "text", "text": "Look:"} and {"type": "image", "image": a PIL image}.
    """

    def __init__(
        self,
        episode: Episode,
        messages: Iterable[Message] | None = None,
        tools: list[Any] | None = None,
        allowed_tokens: Collection[str] = (),
    ) -> None:
        """Start the chat with `messages` and the tool schemas `tools`. Each defaults to that of the row's prompt.

        The spellings in `allowed_tokens` become control tokens in any message.
        """
        assert episode.renderer is not None
        self.messages = copy.deepcopy(list(episode.prompt.messages if messages is None else messages))
        self._episode, self._syntax, self._log = episode, episode.renderer.syntax, episode.chat_log
        self._tools = episode.prompt.tools if tools is None else tools
        allowed = {allowed_tokens} if isinstance(allowed_tokens, str) else set(allowed_tokens)
        self._renderer = ChatRenderer(episode, self._tools, allowed)
        self._splicer = Splicer(episode, self._tools)
        self._contents: dict[Sampled, str] = {}  # This chat's replies in order, each with its message's content.

    def add(self, role: str, content: str | list[dict[str, Any]]) -> None:
        self.messages.append({"role": role, "content": content})

    async def reply(self, prefill: str = "", **changes: Any) -> str:
        """Sample, append and return the assistant's next message. It starts with `prefill`, which is not trained."""
        self._episode.check_limits()
        await read_images(self._episode, self.messages)
        text = self._renderer.text_of(self.messages)
        context = self._splicer.context(text + missing_part(prefill, text), [*self._contents], self._is_intact)
        observed = self._new_since_reply(prefill) if context.observed is None else context.observed
        generation = await self._episode.generate(context.ids, observed, **changes)
        said, ending = reply_and_ending(self._episode, generation)
        escaped = self._renderer.record_reply(prefill, said, generation.token_ids.tolist())
        self._contents[context.followed_by(escaped, ending, generation.token_ids)] = content = prefill + said
        self._log.parsed[content] = self._syntax.parse(content, self._tools, text)
        self.add("assistant", content)
        self._log.record(self.messages, ending, len(self._episode.trajectory.turns))
        return content

    def parse(self, reply: str) -> Reply:
        """Return a reply's `content`, `reasoning` and `calls`, as the model's own syntax marks them."""
        return self._renderer.parse(reply)

    def _is_intact(self, reply: Sampled) -> bool:
        """Return whether a message still says what was sampled. An agent may add to a reply that has no end token."""
        said = self._contents[reply].strip()
        contents = (each.get("content") for each in reversed(self.messages) if each.get("role") == "assistant")
        texts = (content.strip() for content in contents if isinstance(content, str))
        return any(text == said if reply.ending else text.startswith(said) for text in texts)

    def _new_since_reply(self, prefill: str) -> np.ndarray | None:
        """Return the ids that the new messages would add if they were simply appended to the last row, or None."""
        log = self._log
        if not log.shown or log.turn != len(self._episode.trajectory.turns):
            return None
        rest = self._renderer.text_after_reply(log.shown[:-1], log.new_among(self.messages), prefill)
        return None if rest is None else self._splicer.observed(log.ending, rest)
