"""Building each turn's context from text, around the ids that were sampled."""

import copy
import re
import secrets
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import numpy as np

from hpo.agents.chat_log import Message
from hpo.agents.chat_text import ChatText
from hpo.agents.episode import Episode
from hpo.agents.escaping import Escaping
from hpo.agents.observed_images import read_images
from hpo.attention.prefix_tree import shared_start
from hpo.engines.engine import Generation
from hpo.errors import ConfigError

_LEAD_CHARACTERS = 8
_STAND_IN = secrets.token_hex(16)  # Marks a reply's place in a rendered chat. Random, so no other text has it.


def decode(tokenizer: Any, ids: Iterable[int]) -> str:
    return tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False)


def reply_and_ending(episode: Episode, generation: Generation) -> tuple[str, str]:
    """Return a generation's text, and the text of the special token that ended it ("" if none did)."""
    tokenizer, ids = episode.tokenizer, generation.token_ids.tolist()
    if ids and ids[-1] in episode.params.stop_token_ids and not tokenizer.decode(ids[-1:], skip_special_tokens=True):
        return decode(tokenizer, ids[:-1]), decode(tokenizer, ids[-1:])
    return decode(tokenizer, ids), ""


def _encode(episode: Episode, text: str, after: str = "") -> np.ndarray:
    """Tokenise `text` as if it followed the special token `after`, so that SentencePiece adds no leading space."""
    assert episode.renderer is not None
    return np.array(episode.renderer.encode_part(after + text)[bool(after) :], dtype=np.int64)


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
            self.ids = np.concatenate([self._ids, *(_encode(self._episode, text) for text in self._added)])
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


class _Reply(NamedTuple):
    lead: str  # The last few characters of the context before the reply.
    text: str
    ending: str
    ids: np.ndarray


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
        if not episode.renderer.uses_template:
            raise ConfigError("An agent that talks in messages needs data.apply_chat_template=true.")
        self.messages = copy.deepcopy(list(episode.prompt.messages if messages is None else messages))
        self._episode, self._renderer, self._log = episode, episode.renderer, episode.chat_log
        self._tools = episode.prompt.tools if tools is None else tools
        allowed = {allowed_tokens} if isinstance(allowed_tokens, str) else set(allowed_tokens)
        self._escaping = Escaping(self._renderer.control_tokens, episode.prompt.messages, self._log.replies, allowed)
        self._opening = self._renderer.render(episode.prompt.messages, episode.prompt.tools)
        self._chat_text = ChatText(self._render, self._renderer.renders_messages_apart)
        self._replies: list[_Reply] = []
        self._encoded: dict[
            tuple[str, str], np.ndarray
        ] = {}  # Each rewritten context repeats the earlier observations.
        self._text, self._ids = "", np.empty(0, np.int64)  # The last turn's context, as text and as ids.

    def add(self, role: str, content: str | list[dict[str, Any]]) -> None:
        self.messages.append({"role": role, "content": content})

    async def reply(self, prefill: str = "", **changes: Any) -> str:
        """Sample, append and return the assistant's next message. It starts with `prefill`, which is not trained."""
        self._episode.check_limits()
        await read_images(self._episode, self.messages)
        text = self._chat_text.of(self.messages)
        text += _missing_part(prefill, text)
        ids, observed = self._extended(text) or self._anew(text, prefill)
        generation = await self._episode.generate(ids, observed, **changes)
        said, ending = reply_and_ending(self._episode, generation)
        escaped = said
        if self._renderer.escapes_control_tokens:
            escaped = self._escaping.record_reply(prefill, said, generation.token_ids.tolist())
        self._replies.append(_Reply(text[-_LEAD_CHARACTERS:], escaped, ending, generation.token_ids))
        self._text, self._ids = text, ids
        self.add("assistant", prefill + said)
        self._log.record(self.messages, ending, len(self._episode.trajectory.turns))
        return prefill + said

    def _render(self, messages: list[Message], prefill: str = "") -> str:
        if self._renderer.escapes_control_tokens:
            messages = self._escaping.applied_to(messages)
        text = self._renderer.render(messages, self._tools)
        return text + _missing_part(prefill, text)

    def _extended(self, text: str) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the context's ids and the ids that follow the last reply, or None unless `text` extends that reply."""
        if not self._replies:
            return None
        last = self._replies[-1]
        # Some templates trim a reply's whitespace, which is no reason to compute the whole context again.
        for said in (last.text, last.text.strip(), last.text.rstrip()):
            if text.startswith(self._text + said):
                observed = self._observed(last.ending, text[len(self._text) + len(said) :])
                return np.concatenate([self._ids, last.ids, observed]), observed
        return None

    def _anew(self, text: str, prefill: str) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the ids of a first or rewritten context, and the ids of its new observations (None if unknown)."""
        observed = self._new_since_reply(prefill)
        if text == self._opening:
            return self._episode.prompt.token_ids, observed  # Already truncated, and stored once per group.
        self._episode.check_room(text[len(self._opening) :], is_observed=False)  # Omit the prompt: it may yet be cut.
        return self._cut_as_prompt(self._rewritten(text)), observed

    def _new_since_reply(self, prefill: str) -> np.ndarray | None:
        """Return the ids that the new messages would add if they were simply appended to the last row, or None."""
        log = self._log
        if not log.shown or log.turn != len(self._episode.trajectory.turns):
            return None
        history, new = [*log.shown[:-1], {"role": "assistant", "content": _STAND_IN}], log.new_among(self.messages)
        try:
            text = self._render([*history, *new], prefill)
            # Some templates show a tool's output only after a message with `tool_calls`, which the agent has written.
            if any(message["role"] == "tool" for message in new) and text == self._render(history, prefill):
                return None
        except Exception:  # A template is a program, and may refuse these roles in this order.
            return None
        _, found, rest = text.rpartition(_STAND_IN)
        return self._observed(log.ending, rest) if found else None

    def _observed(self, ending: str, rest: str) -> np.ndarray:
        self._episode.check_room(rest, is_observed=True)
        return self._after(ending, rest)

    def _after(self, ending: str, rest: str) -> np.ndarray:
        """Return the ids of the text after a reply, leaving out the end token if the model has already sampled it."""
        if (ending, rest) not in self._encoded:
            self._encoded[ending, rest] = _encode(self._episode, rest.removeprefix(ending), ending)
        return self._encoded[ending, rest]

    def _rewritten(self, text: str) -> np.ndarray:
        """Return the ids of a new row. Replies that the template has left unchanged keep their sampled ids."""
        pieces: list[np.ndarray] = []
        for reply in reversed(self._replies):
            ending = reply.ending or self._renderer.tokenizer.eos_token or ""
            before, found, rest = text.rpartition(reply.lead + reply.text + ending)
            if found:
                pieces[:0] = [reply.ids, self._after(reply.ending, ending + rest)]
                text = before + reply.lead
        return np.concatenate([*self._renderer.encode_texts([text]), *pieces])

    def _cut_as_prompt(self, ids: np.ndarray) -> np.ndarray:
        """If the context starts with the row's prompt, drop the tokens that `data.truncation` cut from that prompt."""
        if not self._renderer.may_be_cut(kept := self._episode.prompt.token_ids):
            return ids
        (whole,) = self._renderer.encode_texts([self._opening])
        shared = shared_start(ids, whole)
        end = len(kept) - (len(whole) - shared)
        is_past_the_cut = end > 0 and np.array_equal(kept[end:], whole[shared:])
        return np.concatenate([kept[:end], ids[shared:]]) if is_past_the_cut else ids


def _missing_part(prefill: str, text: str) -> str:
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
