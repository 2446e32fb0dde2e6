"""From a row's prompt to token ids."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np

from hpo.config.schema import DataConfig
from hpo.data.control_tokens import ControlTokens, is_escaped
from hpo.data.image_text import ImageText, has_marks
from hpo.data.message_parts import images_in, text_of
from hpo.data.readers import Record
from hpo.data.rows import STANDARD_ROLES
from hpo.data.template_fields import TemplateFields
from hpo.data.tool_use import (
    Schema,
    merged_tools,
    reads_tools_column,
    row_tools,
    with_call_objects,
    with_tools_described,
)
from hpo.errors import ConfigError, DataError
from hpo.families.vision import Vision
from hpo.registry import SYNTAXES
from hpo.syntax import Syntax, syntax_name

AgentTools = Callable[[Mapping[str, Any]], Sequence[Schema]]  # Maps a row's columns to its agent's tool schemas.
_CHARACTERS_A_TOKEN = 8  # More than most text has, so text that fits is seldom tokenised twice.
_CUT_TOKENS = 64  # An upper bound on the tokens gained by cutting a text inside a word or a control token.
# What a template can use to look beyond a message's neighbours: state, filters over the chat, and counts from its end.
_LOOKS_FAR = re.compile(r"namespace|revindex|reverse|attr\(|map\(|messages\s*\[[^\]]*-\s*([2-9]|\d\d)|length\W*-|::")
_ANY_TOOL = {
    "type": "function",
    "function": {"name": "f", "description": "F.", "parameters": {"type": "object", "properties": {}, "required": []}},
}


def as_messages(prompt: str | list[dict[str, Any]]) -> list[dict[str, Any]]:
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    # The templates of text models expect a string, and some print a list of parts as Python would.
    return [
        message | {"content": text_of(message)}
        if isinstance(message.get("content"), list) and not images_in([message])
        else message
        for message in prompt
    ]


def truncate(ids: np.ndarray, limit: int, mode: str, whole: Sequence[range] = ()) -> np.ndarray:
    """Return at most `limit` ids, cutting on the left, on the right or in the middle. `whole` spans are not split."""
    if len(ids) <= limit:
        return ids
    head = {"left": 0, "right": limit, "middle": limit // 2}[mode]
    head = next((span.start for span in whole if span.start < head < span.stop), head)
    tail = len(ids) - (0 if mode == "right" else limit - head)
    tail = next((span.stop for span in whole if span.start < tail < span.stop), tail)
    return np.concatenate([ids[:head], ids[tail:]])


def apply_template(tokenizer: Any, messages: Sequence[dict[str, Any]], **options: Any) -> str:
    """Render the chat template. Tool call arguments go in as objects, or as JSON text if the template needs that."""
    options["tokenize"] = False
    if (decoded := [with_call_objects(message) for message in messages]) != list(messages):
        with suppress(Exception):  # DeepSeek's templates fail here, as they append the arguments to a string.
            return tokenizer.apply_chat_template(decoded, **options)
    return tokenizer.apply_chat_template(list(messages), **options)


class PromptRenderer:
    def __init__(
        self,
        tokenizer: Any,
        config: DataConfig,
        agent_tools: AgentTools | None = None,
        escapes_control_tokens: bool = True,
        vision: Vision | None = None,
        tool_format: str = "auto",
    ) -> None:
        """Set up rendering. `escapes_control_tokens` applies to agents' chats only: a row's prompt is never escaped."""
        self.tokenizer, self._config, self._agent_tools = tokenizer, config, agent_tools
        self.escapes_control_tokens = escapes_control_tokens
        self.images = ImageText(vision, tokenizer, config) if vision else None
        self.fetches_image_urls = config.fetch_image_urls
        self.uses_template = config.apply_chat_template
        has_template = tokenizer.chat_template or "chat_template" in config.apply_chat_template_kwargs
        if config.apply_chat_template and not has_template:
            raise ConfigError(
                "The model has no chat template. Set data.apply_chat_template=false to use prompts as they are."
            )
        self._template = config.apply_chat_template_kwargs.get("chat_template") or tokenizer.chat_template
        self.tool_format, self.syntax_name = tool_format, syntax_name(self._template, tool_format)
        self.syntax: Syntax = SYNTAXES.get(self.syntax_name)()
        bos = tokenizer.bos_token_id
        adds_bos = bos is not None and tokenizer("a")["input_ids"][0] == bos
        self._bos = [bos] if adds_bos else []

    def encode(self, records: Sequence[Record]) -> list[np.ndarray]:
        return self.encode_texts([self._render_row(record) for record in records])

    def encode_texts(self, texts: list[str]) -> list[np.ndarray]:
        """Tokenise whole prompts. A model that expects a BOS gets one, whether or not the text starts with it."""
        if any(is_escaped(text) or has_marks(text) for text in texts):
            encoded = [self.encode_part(text) for text in texts]
        else:
            options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
            encoded = self.tokenizer(texts, **options)["input_ids"]
        return [np.array(ids if ids[:1] == self._bos else self._bos + ids, dtype=np.int64) for ids in encoded]

    def encode_part(self, text: str) -> list[int]:
        """Tokenise a piece of text by itself, with no BOS."""
        return (
            self.images.encoded(text, self._encode_plain)
            if self.images and has_marks(text)
            else self._encode_plain(text)
        )

    def _encode_plain(self, text: str) -> list[int]:
        if is_escaped(text):
            return self.control_tokens.encode(text)
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def is_far_over(self, text: str, limit: float) -> bool:
        """Return whether a prefix of the text already exceeds `limit` tokens. The cost depends only on the limit."""
        size = (limit + _CUT_TOKENS) * _CHARACTERS_A_TOKEN
        while size < len(text):
            if len(self.encode_part(text[: int(size)])) > limit + _CUT_TOKENS:
                return True
            size *= 2
        return False

    def may_be_cut(self, prompt_ids: np.ndarray) -> bool:
        # A prompt that has lost a whole picture may be shorter than the limit.
        is_at_limit = len(prompt_ids) == self._config.max_prompt_length or self.images is not None
        return self._config.truncation != "error" and is_at_limit

    @cached_property
    def control_tokens(self) -> ControlTokens:
        return ControlTokens(self.tokenizer, self._template)

    @cached_property
    def fields(self) -> TemplateFields:
        return TemplateFields.of(self.render, self.syntax)

    @cached_property
    def turn_end_ids(self) -> frozenset[int]:
        """Return the ids of the tokens that end a turn in the syntax, such as the one that follows a call."""
        added = self.tokenizer.get_added_vocab() if self.uses_template and self.syntax.stop_tokens else {}
        return frozenset(added[token] for token in self.syntax.stop_tokens if token in added)

    @cached_property
    def takes_tools(self) -> bool:
        """Return whether the chat template renders tool schemas."""
        question = [{"role": "user", "content": "?"}]
        try:
            return self._apply(question, tools=[_ANY_TOOL]) != self._apply(question)
        except Exception:  # A template is a program. If it refuses real messages too, their error says why.
            return True

    @cached_property
    def renders_messages_apart(self) -> bool:
        """Return whether the template's text for a message seems to depend only on the opening and its neighbours."""
        return isinstance(self._template, str) and not _LOOKS_FAR.search(self._template)

    def tools_of(self, fields: Mapping[str, Any]) -> list[Schema]:
        """Return the tool schemas for a row's prompt: its agent's, and those in the row's own tools column."""
        if not self.uses_template:
            return []
        own = row_tools(fields) if reads_tools_column(self._config) else None
        return merged_tools(self._agent_tools(fields) if self._agent_tools else (), own or ())

    def with_tools(self, messages: Sequence[dict[str, Any]], tools: Sequence[Any] | None) -> list[dict[str, Any]]:
        """Return the messages for the template, adding a description of the tools if it cannot render their schemas."""
        if tools and not self.takes_tools:
            return with_tools_described(messages, tools, self.syntax.example)
        return list(messages)

    def render(self, messages: Sequence[dict[str, Any]], tools: Sequence[Any] | None = None, **more: Any) -> str:
        listed = {"tools": list(tools)} if tools and self.takes_tools else {}
        return self._apply(self.with_tools(messages, tools), **listed, **more)

    def _apply(self, messages: Sequence[dict[str, Any]], **more: Any) -> str:
        options = {"add_generation_prompt": True, **self._config.apply_chat_template_kwargs, **more}
        if self.images is None:
            return apply_template(self.tokenizer, messages, **options)
        if self._needs_parts:
            messages = [
                each | {"content": [{"type": "text", "text": text}]}
                if isinstance(text := each.get("content"), str)
                else each
                for each in messages
            ]
        return self.images.rendered(messages, partial(apply_template, self.tokenizer, **options))

    @cached_property
    def _needs_parts(self) -> bool:
        """Whether the template loses a content that is a string, as those of some vision models do."""
        question = [{"role": "user", "content": "Is this shown?"}]
        try:
            return "Is this shown?" not in apply_template(
                self.tokenizer, question, **self._config.apply_chat_template_kwargs
            )
        except Exception:  # A template is a program. If it refuses parts too, that error says why.
            return True

    def _render_row(self, record: Record) -> str:
        text = prompt = record.fields[self._config.prompt_key]
        try:
            if self.uses_template:
                text = self.render(as_messages(prompt), self.tools_of(record.fields))
            text.encode()  # A lone surrogate is valid JSON, but makes the tokenizer fail without saying where.
        except Exception as error:  # A template is a program, and may raise anything.
            raise DataError(f"{record.place}: cannot render the prompt: {error}") from error
        if not text:
            raise DataError(f"{record.place}: the chat template renders this prompt as nothing.")
        for message in as_messages(prompt):  # Many templates pass over a role that they do not know.
            if (
                message["role"] not in STANDARD_ROLES
                and not images_in([message])
                and text_of(message).strip() not in text
            ):
                raise DataError(f"{record.place}: the chat template leaves out the role {message['role']!r}.")
        return text
