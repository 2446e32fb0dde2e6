"""Reading a reply from left to right, so that markup inside a call's argument is never taken for markup."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from hpo.registry import SYNTAXES

register_syntax = SYNTAXES.register
Tools = Sequence[Mapping[str, Any]]
_JSON = json.JSONDecoder()
_MOST_FAILURES = 64  # A call that fails may have searched the whole reply. After so many, the rest is text.


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


class Malformed(NamedTuple):
    """A call that cannot be read. It is never run, and its text stays in the reply's content."""

    advice: str  # What the model may be told.


_Span = tuple[str, slice, Sequence[ToolCall | Malformed]]  # Its kind, its place, and the calls in it.


class Unclosed(ValueError):
    """A value runs to the end of the reply, so whatever follows its start is inside it."""


@dataclass(frozen=True)
class Reply:
    text: str  # As the model wrote it.
    prose: str  # The text without its valid calls.
    content: str  # The prose without the reasoning.
    reasoning: str = ""
    calls: tuple[ToolCall | Malformed, ...] = ()
    is_open: bool = False  # Whether it ends inside its reasoning.

    @cached_property
    def valid_calls(self) -> list[ToolCall]:
        return [call for call in self.calls if isinstance(call, ToolCall)]


class Syntax(ABC):
    """One family's markup. A subclass says where a call starts, and reads and writes one."""

    in_template = "(?!)"  # A pattern that is found in the source of the family's chat templates, and in no other's.
    call_start = "(?!)"  # A pattern.
    call_end = ""  # A pattern. Without one, a call that cannot be read takes the rest of the reply.
    reasoning_tags = ("<think>", "</think>")
    stop_tokens: tuple[str, ...] = ()  # Tokens that end a turn, beside the tokenizer's own.
    history_ends: tuple[str, ...] = ()  # Tokens that end a turn only once it is history.
    needs_fields = False  # Whether the family's templates refuse a reply's markup in a message's content.

    @abstractmethod
    def read(self, text: str, start: int, tools: Tools) -> tuple[list[ToolCall], int]:
        """Return the calls whose markup begins at `start`, and where it ends. Raise ValueError if it is not valid."""

    @abstractmethod
    def write(self, call: ToolCall) -> str:
        """Return the call as the model would write it."""

    @property
    def turn_ends(self) -> tuple[str, ...]:
        return (*self.stop_tokens, *self.history_ends)

    @property
    def example(self) -> str:
        return self.write(ToolCall("NAME", {"KEY": "VALUE"}))

    @property
    def advice(self) -> str:
        return f"write a call as in {self.example}"

    def for_template(self, reply: Reply) -> Reply:
        """Return a reply that has calls in a form that the family's templates render correctly."""
        return reply

    def parse(self, text: str, tools: Tools = (), context: str = "", reads_calls: bool = True) -> Reply:
        """Split a reply. `tools` give the arguments' types, and `context` may end by opening the reasoning."""
        opening, closing = self.reasoning_tags
        whole, text = text, self._without_ending(text)
        is_opened = context.rstrip().endswith(opening) and not text.lstrip().startswith(opening)
        thought_end, spans, calls = 0, list[tuple[str, slice]](), list[ToolCall | Malformed]()
        for kind, span, read in self._spans(text, tools, is_opened):
            if kind == "closing":  # So all that came before was reasoning, calls included.
                thought_end, spans, calls = span.stop, [], []
            else:
                spans.append((kind if reads_calls or kind != "call" else "text", span))
                calls += read if reads_calls else ()

        def joined(*kinds: str) -> str:
            return "".join(text[span] for kind, span in spans if kind in kinds)

        first = text[:thought_end].lstrip().removeprefix(opening).removesuffix(closing)
        content, prose = joined("text"), text[:thought_end] + joined("text", "tag", "thought", "open thought")
        if prose != text:  # The white space around calls and reasoning belongs to their markup.
            content, prose = content.rstrip(), prose.rstrip()
        content = content if content == text else content.lstrip("\n")
        reasoning, is_open = first + joined("thought", "open thought"), any(kind == "open thought" for kind, _ in spans)
        return Reply(whole, prose, content, reasoning.strip(), (*calls,), is_open)

    def _spans(self, text: str, tools: Tools, is_thinking: bool) -> Iterator[_Span]:
        """Cut the text into its parts, in time that is linear in its length."""
        closing, place, failures = self.reasoning_tags[1], 0, 0
        last_closing, first_word = text.rfind(closing), len(text) - len(text.lstrip())
        while failures < _MOST_FAILURES:
            if is_thinking:
                if (end := text.find(closing, place)) < 0:
                    yield "open thought", slice(place, None), ()
                    return
                yield "thought", slice(place, end), ()
                yield "tag", slice(end, place := end + len(closing)), ()
            found = self._marks.search(text, place)
            # A tag that opens late and never closes is only mentioned. In case it is not, no call after it runs.
            if not found or (found["opening"] and found.start() > max(first_word, last_closing)):
                break
            yield "text", slice(place, found.start()), ()
            if (is_thinking := bool(found["opening"])) or found["closing"]:
                yield "tag" if is_thinking else "closing", slice(found.start(), place := found.end()), ()
            else:
                read, place = self._calls_at(text, found, tools)
                is_valid = bool(read) and isinstance(read[0], ToolCall)
                failures += not is_valid
                yield "call" if is_valid else "text", slice(found.start(), place), read
        yield "text", slice(place, None), ()

    @cached_property
    def _marks(self) -> re.Pattern[str]:
        opening, closing = map(re.escape, self.reasoning_tags)
        return re.compile(f"(?P<opening>{opening})|(?P<closing>{closing})|{self.call_start}")

    def _without_ending(self, text: str) -> str:
        return next((text.removesuffix(token) for token in self.stop_tokens if text.endswith(token)), text)

    def _calls_at(self, text: str, start: re.Match[str], tools: Tools) -> tuple[Sequence[ToolCall | Malformed], int]:
        try:
            calls, place = self.read(text, start.start(), tools)
            return [checked(call) for call in calls], place
        except (RecursionError, TypeError, ValueError) as error:
            is_unclosed = isinstance(error, Unclosed)
        if not self.call_end:
            return [Malformed(self.advice)], len(text)
        end, inner = (re.compile(each).search(text, start.end()) for each in (self.call_end, self.call_start))
        if not end:
            return [], len(text)  # It was cut short.
        if inner and inner.start() < end.start():
            between = re.sub(r'"(?:\\.|[^"\\])*"', "", text[start.end() : inner.start()], flags=re.DOTALL)
            if not (is_unclosed or re.search('[<"]', between)):
                return [], start.end()  # No string or tag is open, so the model has begun again.
            is_unclosed = True
        return [Malformed(self.advice)], len(text) if is_unclosed else end.end()


def checked(call: ToolCall) -> ToolCall:
    """Return the call, or raise ValueError unless it can be sent as JSON and tokenised."""
    if not (isinstance(call.name, str) and call.name and isinstance(call.arguments, dict)):
        raise ValueError("A call has a name, and an object as its arguments.")
    json.dumps(call, ensure_ascii=False, allow_nan=False).encode()
    return call


def call_from_json(value: Any) -> ToolCall:
    if not isinstance(value, dict):
        raise ValueError("A call is an object.")
    arguments = value.get("arguments") or value.get("parameters") or {}
    return ToolCall(value.get("name", ""), json.loads(arguments) if isinstance(arguments, str) else arguments)


def expect(pattern: str, text: str, start: int) -> re.Match[str]:
    if not (found := re.compile(pattern).match(text, start)):
        raise ValueError(f"Expected {pattern}")
    return found


def json_at(text: str, start: int) -> tuple[Any, int]:
    """Return the JSON value that begins at `start`, after any white space, and where it ends."""
    return _JSON.raw_decode(text, expect(r"\s*", text, start).end())


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
