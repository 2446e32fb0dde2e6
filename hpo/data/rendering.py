"""From a row's prompt to token ids."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hpo.config.schema import DataConfig
from hpo.data.readers import Record
from hpo.data.rows import STANDARD_ROLES
from hpo.errors import ConfigError, DataError


def as_messages(prompt: str | list[dict[str, Any]]) -> list[dict[str, Any]]:
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    # The templates of text models expect a string, and some print a list of parts as Python would.
    return [
        message | {"content": "".join(part["text"] for part in message["content"])}
        if isinstance(message.get("content"), list)
        else message
        for message in prompt
    ]


def truncate(ids: np.ndarray, limit: int, mode: str) -> np.ndarray:
    """Cut on the left, on the right or in the middle."""
    if len(ids) <= limit:
        return ids
    head = {"left": 0, "right": limit, "middle": limit // 2}[mode]
    return np.concatenate([ids[:head], ids[len(ids) - (limit - head) :]])


class PromptRenderer:
    def __init__(self, tokenizer: Any, config: DataConfig) -> None:
        self.tokenizer, self._config = tokenizer, config
        self.uses_template = config.apply_chat_template
        has_template = tokenizer.chat_template or "chat_template" in config.apply_chat_template_kwargs
        if config.apply_chat_template and not has_template:
            raise ConfigError(
                "The model has no chat template. Set data.apply_chat_template=false to use prompts as they are."
            )
        bos = tokenizer.bos_token_id
        adds_bos = bos is not None and tokenizer("a")["input_ids"][0] == bos
        self._bos = [bos] if adds_bos else []

    def encode(self, records: Sequence[Record]) -> list[np.ndarray]:
        return self.encode_texts([self._render_row(record) for record in records])

    def encode_texts(self, texts: list[str]) -> list[np.ndarray]:
        """Whole prompts. A model that wants a BOS gets one, whether or not its template or the text has it."""
        encoded = self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        return [
            np.array(ids if ids[:1] == self._bos else self._bos + ids, dtype=np.int64) for ids in encoded["input_ids"]
        ]

    def render(self, messages: Sequence[dict[str, Any]], **more: Any) -> str:
        options = {"add_generation_prompt": True, **self._config.apply_chat_template_kwargs, **more, "tokenize": False}
        return self.tokenizer.apply_chat_template(list(messages), **options)

    def _render_row(self, record: Record) -> str:
        text = prompt = record.fields[self._config.prompt_key]
        try:
            if self.uses_template:
                text = self.render(as_messages(prompt))
            text.encode()  # Half a surrogate pair is valid JSON, and makes the tokenizer fail with no hint of where.
        except Exception as error:  # A template is a program, and may raise anything.
            raise DataError(f"{record.place}: cannot render the prompt: {error}") from error
        if not text:
            raise DataError(f"{record.place}: the chat template renders this prompt as nothing.")
        for message in as_messages(prompt):  # Many templates pass over a role that they do not know.
            if message["role"] not in STANDARD_ROLES and (message.get("content") or "").strip() not in text:
                raise DataError(f"{record.place}: the chat template leaves out the role {message['role']!r}.")
        return text
