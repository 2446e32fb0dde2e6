"""Finding the prompts that may be too long, without rendering or tokenising the others."""

from collections.abc import Sequence
from math import inf
from typing import Any

from hpo.data.readers import Record
from hpo.data.rendering import PromptRenderer, as_messages
from hpo.data.tool_use import TOOLS_COLUMN
from hpo.errors import DataError

SAMPLE = 256  # How many rows are always measured, to check that the upper bounds hold for this model.
_SEAMS = 2  # Tokens that a message may gain where it meets the template's text.
_MOST_WORDS, _LONGEST_WORD = 50_000, 40
_Kind = tuple[str, tuple[str, ...]]  # A row's agent, which may list tools, and its messages' roles.


def possibly_overlong_rows(
    records: Sequence[Record], renderer: PromptRenderer, prompt_key: str, limit: int
) -> Sequence[int]:
    """Return the rows whose prompt may be too long, because its upper bound on tokens is over `limit`."""
    if len(records) <= SAMPLE:
        return range(len(records))
    bounds = _Bounds(renderer, prompt_key)
    sample = [records[row * len(records) // SAMPLE] for row in range(SAMPLE)]
    if any(len(ids) > bounds.of(record, 0) for record, ids in zip(sample, renderer.encode(sample), strict=True)):
        return range(len(records))  # A bound failed, as it can when a template repeats a message.
    return [row for row, record in enumerate(records) if bounds.of(record, limit) > limit]


class _Bounds:
    """Upper bounds on prompt lengths: the messages' text, plus the template's overhead for their roles and agent."""

    def __init__(self, renderer: PromptRenderer, prompt_key: str) -> None:
        self._renderer, self._prompt_key = renderer, prompt_key
        self._added: dict[_Kind, float] = {}
        self._words = _WordLengths(renderer.tokenizer)

    def of(self, record: Record, enough: int) -> float:
        """Return an upper bound on the prompt's tokens. A bound of `enough` or less is not tightened any further."""
        if record.fields.get(TOOLS_COLUMN):
            return inf  # Templates spell schemas out in many ways.
        roles, texts = [], []
        for message in as_messages(record.fields[self._prompt_key]):
            if len(message) != 2 or not message.get("content") or isinstance(message["content"], list):
                return inf  # There is no telling how the template renders such a message.
            roles.append(message["role"])
            texts.append(message["content"])
        kind = str(record.fields.get("agent_name")), tuple(roles)
        added = self._added.get(kind) or self._measure_template(record, kind)
        try:
            size = added + len("".join(texts).encode())  # A token stands for a byte or more.
        except UnicodeEncodeError:
            return inf
        return size if size <= enough else min(size, added + sum(map(self._words.total, texts)))

    def _measure_template(self, record: Record, kind: _Kind) -> float:
        roles = kind[1]
        # No template contains this mark, so the renderer notices if it leaves a role out.
        messages = [{"role": role, "content": f"\u00a7{number}"} for number, role in enumerate(roles)]
        probe = record.fields | {self._prompt_key: messages if self._renderer.uses_template else "\u00a7"}
        try:
            self._added[kind] = len(self._renderer.encode([Record(record.place, probe)])[0]) + _SEAMS * len(roles)
        except DataError:
            self._added[kind] = inf  # Measure the real rows instead, which shows whether they are at fault.
        return self._added[kind]


class _WordLengths(dict[str, int]):
    """A cache of each word's token count, with its leading space. Tokenizers split at spaces, so the counts add up."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__()
        self._tokenizer = tokenizer

    def total(self, text: str) -> int:
        words = text.split(" ")
        return len(words[0].encode()) + sum(map(self.__getitem__, words[1:]))

    def __missing__(self, word: str) -> int:
        if len(self) >= _MOST_WORDS or len(word) > _LONGEST_WORD:
            return 1 + len(word.encode())
        self[word] = len(self._tokenizer.encode(f" {word}", add_special_tokens=False))
        return self[word]
