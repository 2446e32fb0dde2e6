"""The text that a model would have had to write for each of a chat's replies, and the context that it would see."""

import re
import secrets
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

from hpo.agents.structured import structured, without_own_keys
from hpo.data.chats import Replies
from hpo.data.message_parts import Message, text_of
from hpo.data.rendering import PromptRenderer, as_messages
from hpo.data.template_fields import REASONING_KEYS, call_field
from hpo.data.tool_use import Schema, with_call_objects
from hpo.errors import ConfigError, DataError
from hpo.syntax import Reply, ToolCall
from hpo.syntax.syntax import call_from_json, checked
from hpo.tracking.terminal import warn

_MARK = f"_{secrets.randbits(96)}_"  # Finds a place in a rendered chat. Digits pass through any filter.
_QUESTION = {"role": "user", "content": "?"}
_ANSWER = {"role": "assistant", "content": _MARK}


class _Render(Protocol):
    def __call__(self, messages: Sequence[Message], **options: Any) -> str: ...


class Exchange(NamedTuple):
    context: str
    reply: str  # Its end token included.
    ending: str


class ReplyTexts:
    """A reply's context is the chat before it with the generation prompt, whatever the template later makes of it."""

    def __init__(self, renderer: PromptRenderer, end_token_ids: Collection[int]) -> None:
        self._renderer, self._syntax = renderer, renderer.syntax
        self._eos, controls = renderer.tokenizer.eos_token, renderer.control_tokens.by_id
        self._stops = {controls[number] for number in {*end_token_ids, *renderer.turn_end_ids} if number in controls}
        self._has_dropped_reasoning = False
        if self._ending not in self._stops:
            warn(
                f"the chat template ends a reply with {self._ending}, and the model's generation config does not stop "
                "there. Add that token's id to eos_token_id in the trained model's generation_config.json."
            )

    def exchanges(self, messages: Sequence[Message], replies: Replies, tools: Sequence[Schema]) -> Iterator[Exchange]:
        if not self._renderer.uses_template:
            yield Exchange(text_of(messages[0]), text_of(messages[1]) + self._ending, self._ending)
            return
        options: dict[str, Any] = (
            {} if replies.enable_thinking is None else {"enable_thinking": replies.enable_thinking}
        )
        render: _Render = partial(self._renderer.render, tools=tools, **options)
        messages = [*map(self._for_template, as_messages(list(messages)))]
        for place in replies.places:
            history, message = self._history(messages[:place], replies, tools), messages[place]
            context, text = render(history), text_of(message)
            has_raw_calls = "tool_calls" not in message and bool(self._syntax.parse(text, tools).valid_calls)
            if replies.are_verbatim or (has_raw_calls and not any(map(message.get, REASONING_KEYS))):
                text = self._as_written(text, context)
            else:
                text = self._as_rendered(message, history, context, render)
            yield Exchange(context, *self._ended(text, has_raw_calls or "tool_calls" in message))

    def _for_template(self, message: Message) -> Message:
        """Put an assistant's reasoning and calls where this template looks for them."""
        if message["role"] != "assistant":
            return message
        fields = self._renderer.fields
        message = {"content": ""} | {name: value for name, value in message.items() if value not in (None, [])}
        if fields.reasoning_key and (reasoning := _reasoning_field(message)):
            message[fields.reasoning_key] = reasoning
        if "tool_calls" in message and not (fields.shows_calls or fields.has_other_syntax):
            entries = with_call_objects(message)["tool_calls"]
            calls = [self._syntax.write(checked(call_from_json(each.get("function", each)))) for each in entries]
            del message["tool_calls"]
            message["content"] = "\n".join(filter(None, [text_of(message), *calls]))
        return message

    def _history(self, messages: list[Message], replies: Replies, tools: Sequence[Schema]) -> list[Message]:
        """Return the messages as an episode would give them to the template."""
        answered = {id(each) for each, after in pairwise(messages) if after["role"] == "tool"}
        answered |= {id(each) for at, each in enumerate(messages) if replies.are_verbatim and at in replies.places}

        def parsed(message: Message) -> Reply | None:
            is_raw = id(message) in answered and "tool_calls" not in message
            return self._syntax.parse(text_of(message), tools) if is_raw else None

        return [*map(without_own_keys, structured(messages, parsed, self._renderer))]

    def _as_written(self, text: str, context: str) -> str:
        opening = self._syntax.reasoning_tags[0].rstrip()
        if context.rstrip().endswith(opening) and text.lstrip().startswith(opening):
            return text.lstrip().removeprefix(opening).lstrip("\n")
        return text if text[:1].isspace() else self._leading_space + text

    def _as_rendered(self, message: Message, history: list[Message], context: str, render: _Render) -> str:
        """Return what the template writes for the message while it is the last, and any reasoning that it drops."""
        opening, closing = (tag.strip() for tag in self._syntax.reasoning_tags)
        thought, has_thought, answer = text_of(message).rpartition(closing)
        reasoning = _reasoning_field(message) or thought.strip().removeprefix(opening).strip()
        is_open, is_closed = (context.rstrip().endswith(tag) for tag in (opening, closing))
        if is_closed and reasoning and not self._has_dropped_reasoning:
            self._has_dropped_reasoning = True
            warn("some replies have reasoning that is not trained, because thinking is off in their prompt.")

        whole = render([*history, message], add_generation_prompt=False)
        if whole.startswith(context):
            text = whole[len(context) :]
        else:
            text = self._after_header(message, history, render, opening, closing)
            if is_open or is_closed:  # The prompt has begun the reasoning in its own way, so the template's block goes.
                has_block = text.lstrip().startswith((opening, closing))
                text = text.partition(closing)[2] if has_block else f"\n\n{text}"
                return text.lstrip("\n") if is_closed else f"{reasoning}{chr(10) * bool(reasoning)}{closing}{text}"
        if is_closed or closing in text or not reasoning:
            return text
        if has_thought:
            return (
                self._as_written(thought, context) + closing + answer[: -len(answer.lstrip()) or None] + text.lstrip()
            )
        if reasoning in text:
            return text
        return self._as_written(f"{opening}\n{reasoning}\n{closing}\n\n{text.lstrip()}", context)

    def _after_header(self, message: Message, history: list[Message], render: _Render, *tags: str) -> str:
        """Find a reply in a template that rewrites the chat before it, or whose prompt opens the reasoning."""
        content = history[-1].get("content") or ""
        content = content + _MARK if isinstance(content, str) else [*content, {"type": "text", "text": _MARK}]
        marked = [*history[:-1], history[-1] | {"content": content}]
        header = re.split("|".join(map(re.escape, tags)), render(marked).partition(_MARK)[2])[0]
        rest = render([*marked, message], add_generation_prompt=False).partition(_MARK)[2]
        if not header or not rest.startswith(header.rstrip()):
            raise DataError(f"the template opens a reply with {header!r:.60} to generate, and {rest!r:.60} otherwise")
        return rest.removeprefix(header if rest.startswith(header) else header.rstrip())

    def _ended(self, text: str, has_calls: bool) -> tuple[str, str]:
        """Return the text up to its end token, and that token. The model never writes what a template adds later."""
        ends, rest, found = {self._ending, *self._stops}, text.rstrip(), None
        while token := next((each for each in ends if rest.endswith(each)), None):
            found, rest = (rest, token), rest.removesuffix(token).rstrip()
        token = self._ending_of_calls if has_calls else self._ending
        return found or (text + token, token)

    @cached_property
    def _ending(self) -> str:
        """The token after a plain reply. Some templates write it only when the next message comes."""
        last = self._probe([_QUESTION, _ANSWER])[1].lstrip()
        later = self._probe([_QUESTION, _ANSWER, _QUESTION])[1].lstrip()
        own = [token for token in self._renderer.control_tokens.special if last.startswith(token)]
        own += [token for token in self._stops if last.startswith(token) or later.startswith(token)]
        if not (own or self._eos):
            raise ConfigError("The model's tokenizer has no end token, so a reply could not be taught to end.")
        return own[0] if own else self._eos

    @cached_property
    def _ending_of_calls(self) -> str:
        call = call_field(ToolCall("probe", {"place": _MARK}), "call00000")
        result = {"role": "tool", "content": "?", "tool_call_id": call["id"], "name": "probe"}
        after = self._probe([_QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}, result])[1]
        found = re.search("|".join(map(re.escape, {self._ending, *self._stops})), after)
        return found[0] if found else self._ending

    @cached_property
    def _leading_space(self) -> str:
        """The space that a template such as "Assistant:" leaves for the model to write."""
        before = self._probe([_QUESTION, _ANSWER])[0]
        return " " if before == f"{self._renderer.render([_QUESTION])} " else ""

    def _probe(self, messages: list[Message]) -> tuple[str, str]:
        """Return the rendered chat before and after the mark."""
        if not self._renderer.uses_template:
            return "", ""
        try:
            before, _, after = self._renderer.render(messages, add_generation_prompt=False).partition(_MARK)
        except Exception:  # A template is a program, and may refuse these messages.
            return "", ""
        return before, after


def _reasoning_field(message: Message) -> str:
    return next((message[key].strip() for key in REASONING_KEYS if isinstance(message.get(key), str)), "")
