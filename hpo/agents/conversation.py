"""Building each turn's context from text, around the ids that were sampled."""

import copy
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from hpo.agents.episode import Episode
from hpo.errors import ConfigError
from hpo.workers.rollout.engine import Generation

Message = dict[str, Any]
_LEAD_CHARACTERS = 8


def decode(tokenizer: Any, ids: Iterable[int]) -> str:
    return tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False)


def reply_and_ending(episode: Episode, generation: Generation) -> tuple[str, str]:
    """The text of a generation, and that of the special token that ended it, if one did."""
    tokenizer, ids = episode.tokenizer, generation.token_ids.tolist()
    if ids and ids[-1] in episode.params.stop_token_ids and not tokenizer.decode(ids[-1:], skip_special_tokens=True):
        return decode(tokenizer, ids[:-1]), decode(tokenizer, ids[-1:])
    return decode(tokenizer, ids), ""


def _encode(episode: Episode, text: str, after: str = "") -> np.ndarray:
    """`after` is a special token before the text. Without it, SentencePiece would start the text with a space."""
    ids = episode.tokenizer(after + text, add_special_tokens=False, verbose=False)["input_ids"]
    return np.array(ids[bool(after) :], dtype=np.int64)


class Transcript:
    """Raw text: what is added is tokenised by itself, with no template and no special tokens."""

    def __init__(self, episode: Episode, text: str | None = None) -> None:
        """It starts with `text`, or else with the row's prompt."""
        assert episode.renderer is not None
        self._episode = episode
        self.ids = episode.prompt.token_ids if text is None else episode.renderer.encode_texts([text])[0]

    def add(self, text: str) -> None:
        self.ids = np.concatenate([self.ids, _encode(self._episode, text)])

    async def reply(self, **changes: Any) -> str:
        generation = await self._episode.generate(self.ids, **changes)
        self.ids = np.concatenate([self.ids, generation.token_ids])
        return reply_and_ending(self._episode, generation)[0]


class _Reply(NamedTuple):
    lead: str  # The end of the text before it.
    text: str
    ending: str
    ids: np.ndarray


class Chat:
    """Messages, rendered by the model's chat template. Edit `messages` freely between replies.

    While each rendering extends the last, the episode is one row. Otherwise the next turn starts a new row.
    """

    def __init__(
        self, episode: Episode, messages: Iterable[Message] | None = None, tools: list[Any] | None = None
    ) -> None:
        """It starts with `messages`, or else with the row's. `tools` are schemas, for the template."""
        assert episode.renderer is not None
        if not episode.renderer.uses_template:
            raise ConfigError("An agent that talks in messages needs data.apply_chat_template=true.")
        self.messages = copy.deepcopy(list(episode.prompt.messages if messages is None else messages))
        self._episode, self._renderer = episode, episode.renderer
        self._options = {"tools": tools} if tools else {}
        self._replies: list[_Reply] = []
        self._text, self._ids = "", np.empty(0, np.int64)  # Of the last turn's context.

    def add(self, role: str, content: str) -> None:
        self.messages.append({"role": role, "content": content})

    async def reply(self, prefill: str = "", **changes: Any) -> str:
        """Sample the assistant's next message and append it. `prefill` is its start, which is not trained."""
        text = self._renderer.render(self.messages, **self._options)
        if not text.rstrip().endswith(prefill):  # Some templates open with <think> themselves.
            text += prefill
        ids = self._extended(text) if self._replies else self._first(text)
        generation = await self._episode.generate(ids, **changes)
        said, ending = reply_and_ending(self._episode, generation)
        self._replies.append(_Reply(text[-_LEAD_CHARACTERS:], said, ending, generation.token_ids))
        self._text, self._ids = text, ids
        self.add("assistant", prefill + said)
        return prefill + said

    def _first(self, text: str) -> np.ndarray:
        prompt = self._episode.prompt
        if text == self._renderer.render(prompt.messages):
            return prompt.token_ids  # Cut as `data.truncation` asks, and held once for the group.
        return self._renderer.encode_texts([text])[0]

    def _extended(self, text: str) -> np.ndarray:
        last = self._replies[-1]
        # A template that only trims a reply is no reason to compute the whole context again.
        for said in (last.text, last.text.strip(), last.text.rstrip()):
            if text.startswith(self._text + said):
                rest = text[len(self._text) + len(said) :]
                return np.concatenate([self._ids, last.ids, self._after(last, rest)])
        return self._rewritten(text)

    def _after(self, reply: _Reply, rest: str) -> np.ndarray:
        """The ids of what follows a reply, without the end token if the model has sampled that itself."""
        return _encode(self._episode, rest.removeprefix(reply.ending), reply.ending)

    def _rewritten(self, text: str) -> np.ndarray:
        """The ids of a new row. Replies that the template has left as they were keep their sampled ids."""
        pieces: list[np.ndarray] = []
        for reply in reversed(self._replies):
            ending = reply.ending or self._renderer.tokenizer.eos_token or ""
            before, found, rest = text.rpartition(reply.lead + reply.text + ending)
            if found:
                pieces[:0] = [reply.ids, self._after(reply, ending + rest)]
                text = before + reply.lead
        return np.concatenate([*self._renderer.encode_texts([text]), *pieces])
