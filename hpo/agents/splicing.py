"""Turning a rendered chat into ids, around the ids that were sampled."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from hpo.agents.episode import Episode
from hpo.attention.prefix_tree import shared_start
from hpo.data.control_tokens import unescaped
from hpo.engines.engine import Generation
from hpo.syntax.syntax import Tools

_LEAD_CHARACTERS, _TAIL_CHARACTERS = 8, 64
_ENDS_TRIED = 8  # A reply's own text may hold tokens that end a turn, as harmony's does after its reasoning.
Pieces = tuple[np.ndarray, ...]  # Contexts share their pieces, so that memory does not grow with the square of turns.


def decode(tokenizer: Any, ids: Iterable[int]) -> str:
    return tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False)


def reply_and_ending(episode: Episode, generation: Generation) -> tuple[str, str]:
    """Return a generation's text, and the text of the special token that ended it ("" if none did)."""
    tokenizer, ids = episode.tokenizer, generation.token_ids.tolist()
    if ids and ids[-1] in episode.params.stop_token_ids and not tokenizer.decode(ids[-1:], skip_special_tokens=True):
        return decode(tokenizer, ids[:-1]), decode(tokenizer, ids[-1:])
    return decode(tokenizer, ids), ""


def encode_after(episode: Episode, text: str, after: str = "") -> np.ndarray:
    """Tokenise `text` as if it followed the special token `after`, so that SentencePiece adds no leading space."""
    assert episode.renderer is not None
    return np.array(episode.renderer.encode_part(after + text)[bool(after) :], dtype=np.int64)


@dataclass(frozen=True, eq=False)
class Sampled:
    """A reply, with enough of its context to recognise that in a later one."""

    context: Pieces
    context_length: int  # In characters.
    context_hash: int
    context_tail: str
    text: str  # With the spellings that were not sampled as control tokens escaped.
    ending: str
    ids: np.ndarray

    def follows_its_context_in(self, text: str) -> bool:
        end = self.context_length
        return text.endswith(self.context_tail, 0, end) and hash(text[:end]) == self.context_hash


class Context(NamedTuple):
    text: str
    pieces: Pieces
    observed: np.ndarray | None = None  # The ids after the last reply, if that kept its place.

    @property
    def ids(self) -> np.ndarray:
        return self.pieces[0] if len(self.pieces) == 1 else np.concatenate(self.pieces)

    def followed_by(self, text: str, ending: str, ids: np.ndarray) -> Sampled:
        return Sampled(self.pieces, len(self.text), hash(self.text), self.text[-_TAIL_CHARACTERS:], text, ending, ids)


class Splicer:
    def __init__(self, episode: Episode, tools: Tools) -> None:
        assert episode.renderer is not None
        self._episode, self._renderer, self._tools = episode, episode.renderer, tools
        self._syntax, self._eos = episode.renderer.syntax, episode.tokenizer.eos_token or ""
        self._turn_ends = self._syntax.turn_ends
        self._opening = self._renderer.render(episode.prompt.messages, episode.prompt.tools)
        self._encoded: dict[tuple[str, str], np.ndarray] = {}  # Each rewritten context repeats earlier observations.

    def context(self, text: str, replies: Sequence[Sampled], is_intact: Callable[[Sampled], bool]) -> Context:
        """Return the ids of a rendered chat. `replies` are in order, and `is_intact` says if the chat has one unedited.

        Up to the last reply that the text shows in its own context, the ids are those of that turn.
        """
        for place in reversed(range(len(replies))):
            reply = replies[place]
            if not (reply.follows_its_context_in(text) and is_intact(reply)):
                continue
            if (end := self._end_of(reply, text)) is None:
                continue
            ids, ending, rest = self._joint(reply, text[end:])
            if later := replies[place + 1 :]:
                self._episode.check_room(rest, is_observed=False)
                rest, pieces = self._around(rest, later)
                return Context(text, (*reply.context, ids, self._after(ending, rest), *pieces))
            observed = self.observed(ending, rest)
            return Context(text, (*reply.context, ids, observed), observed)
        if text == self._opening:
            return Context(text, (self._episode.prompt.token_ids,))  # Already truncated, and stored once per group.
        self._episode.check_room(text[len(self._opening) :], is_observed=False)  # Omit the prompt: it may yet be cut.
        start, pieces = self._around(text, replies)
        return Context(text, (self._cut_as_prompt(np.concatenate([*self._renderer.encode_texts([start]), *pieces])),))

    def observed(self, ending: str, rest: str) -> np.ndarray:
        """Return the ids of the text that follows a reply with this ending, if the episode has room for them."""
        self._episode.check_room(rest, is_observed=True)
        return self._after(ending, rest)

    def _end_of(self, reply: Sampled, text: str) -> int | None:
        """Return where the reply ends in the text, or None if the template has changed what it says."""
        start = reply.context_length
        end_token = _any_of(reply.ending, self._eos, *self._turn_ends)
        # White space that a template trims is no reason to compute the whole context again.
        for said in (reply.text, reply.text.strip(), reply.text.rstrip()):
            if text.startswith(said, start):
                end = start + len(said)
                # After an end token that was sampled, the template may add nothing before its own.
                found = end_token.search(text, end) if reply.ending else None
                if not found or not text[end : found.start()].strip() or reply.text.endswith(self._turn_ends):
                    return end
        if not reply.text.strip():
            return None
        # Nor is its own way of writing the same reasoning and the same calls.
        ends = end_token.finditer(text, start)
        sampled = self._syntax.parse(unescaped(reply.text), self._tools, reply.context_tail)
        for end in (found.start() for found in islice(ends, _ENDS_TRIED)):
            shown = self._syntax.parse(unescaped(text[start:end]), self._tools, reply.context_tail)
            # Many templates have no place for text beside a call.
            contents = (sampled.content.strip(), *[""] * bool(sampled.valid_calls))
            if (
                shown.valid_calls == sampled.valid_calls
                and sampled.reasoning in shown.reasoning
                and shown.content.strip() in contents
            ):
                return end
        return None

    def _joint(self, reply: Sampled, rest: str) -> tuple[np.ndarray, str, str]:
        """Return the reply's ids, the end token among them and the text after it, so that the turn ends only once."""
        if reply.ending and rest.lstrip().startswith(reply.ending):
            return reply.ids, reply.ending, rest.lstrip()
        shown = next((token for token in self._turn_ends if rest.startswith(token)), "")
        if shown and reply.ending in self._syntax.stop_tokens:  # So gpt-oss's <|return|> becomes <|end|>.
            return reply.ids[:-1], "", rest
        return reply.ids, reply.ending, rest.removeprefix(shown) if reply.text.endswith(shown) else rest

    def _after(self, ending: str, rest: str) -> np.ndarray:
        """Return the ids of the text after a reply, leaving out the end token if the model has already sampled it."""
        if (ending, rest) not in self._encoded:
            self._encoded[ending, rest] = encode_after(self._episode, rest.removeprefix(ending), ending)
        return self._encoded[ending, rest]

    def _around(self, text: str, replies: Sequence[Sampled]) -> tuple[str, list[np.ndarray]]:
        """Return the text up to the first reply that it has unchanged, and the ids from there on."""
        pieces: list[np.ndarray] = []
        for reply in reversed(replies):
            lead = reply.context_tail[-_LEAD_CHARACTERS:]
            ending = reply.ending or self._eos
            before, found, rest = text.rpartition(lead + reply.text + ending)
            if found:
                pieces[:0] = [reply.ids, self._after(reply.ending, ending + rest)]
                text = before + lead
        return text, pieces

    def _cut_as_prompt(self, ids: np.ndarray) -> np.ndarray:
        """If the context starts with the row's prompt, drop the tokens that `data.truncation` cut from that prompt."""
        if not self._renderer.may_be_cut(kept := self._episode.prompt.token_ids):
            return ids
        (whole,) = self._renderer.encode_texts([self._opening])
        shared = shared_start(ids, whole)
        end = len(kept) - (len(whole) - shared)
        is_past_the_cut = end > 0 and np.array_equal(kept[end:], whole[shared:])
        return np.concatenate([kept[:end], ids[shared:]]) if is_past_the_cut else ids


@cache
def _any_of(*tokens: str) -> re.Pattern[str]:
    return re.compile("|".join(re.escape(token) for token in tokens if token) or "(?!)")
