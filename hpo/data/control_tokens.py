"""Keeping a control token's spelling as text, through a chat template and the tokenizer.

`escape` puts a mark inside each spelling, so that neither recognises it as a token. `encode` removes the marks again.
"""

import re
import secrets
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, Tokenizer

# Digits pass unchanged through a template's filters, such as tojson, trim and upper. The digits are random so that no
# real text contains the mark, and the mark never reaches the token ids.
_MARK = f"_{secrets.randbits(96)}_"
_CONTROL_SHAPE = re.compile("<[|\uff5c].+[|\uff5c]>")


class ControlTokens:
    """A tokenizer's special tokens, and the other added tokens that are markup, such as Qwen's <tool_response>."""

    def __init__(self, tokenizer: Any, template: Any = None) -> None:
        """Find the control tokens. `template` is the chat template's source, by default the tokenizer's own."""
        self._tokenizer, self._added = tokenizer, tokenizer.added_tokens_decoder
        template = template or tokenizer.chat_template or ""
        source = "".join(template.values()) if isinstance(template, Mapping) else template
        named = set(tokenizer.all_special_tokens)
        self.special = {each.content for each in self._added.values() if each.special or each.content in named}
        self.by_id: dict[int, str] = {
            number: each.content
            for number, each in self._added.items()
            if len(each.content) > 1 and (each.content in self.special or _is_markup(each.content, source))
        }
        self.unflagged = set(self.by_id.values()) - self.special
        longest_first = sorted(self.by_id.values(), key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def spelt_in(self, text: str) -> set[str]:
        return set(self._pattern.findall(text))

    def among(self, ids: Iterable[int]) -> set[str]:
        """Return the spellings of the control tokens among `ids`."""
        return {self.by_id[number] for number in self.by_id.keys() & set(ids)}

    def escape(self, value: Any, allowed: Collection[str] = ()) -> Any:
        """Return a copy of a text or message in which only the spellings in `allowed` will become control tokens."""
        if isinstance(value, Mapping):
            return {self.escape(name, allowed): self.escape(each, allowed) for name, each in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(each, allowed) for each in value]
        if not isinstance(value, str):
            return value
        pieces, start, searched = [], 0, 0
        while found := self._pattern.search(value, searched):
            if found[0] in allowed:
                searched = found.end()
            else:  # Resume the search inside this match, where another spelling may begin.
                pieces.append(value[start : found.start() + 1])
                start = searched = found.start() + 1
        return _MARK.join([*pieces, value[start:]])

    def encode(self, text: str) -> list[int]:
        """Return the ids of a text that may contain escaped spellings. No special token is added."""
        if not is_escaped(text):
            return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        if not hasattr(self._tokenizer, "backend_tokenizer"):  # Without a backend, split the text at each mark instead.
            return [number for piece in text.split(_MARK) for number in self.encode(piece)]
        plain, aliases, real_ids = self._with_aliases
        text = "".join(self._pattern.sub(lambda found: aliases[found[0]], piece) for piece in text.split(_MARK))
        ids = []
        for number in plain.encode(text, add_special_tokens=False).ids:
            if number in real_ids:
                ids.append(real_ids[number])
            elif number in self.by_id and number != self._tokenizer.unk_token_id:
                # A unigram model finds control tokens in any text, as they are among its pieces. Spell them out.
                ids += [token.id for letter in self.by_id[number] for token in plain.model.tokenize(letter)]
            else:
                ids.append(number)
        return ids

    @cached_property
    def _with_aliases(self) -> tuple[Tokenizer, dict[str, str], dict[Any, int]]:
        """Return a tokenizer that knows control tokens only by alias, the aliases, and a map back to the real ids.

        Tokenising the whole text in one call keeps the merges and spaces that separate calls would change.
        `split_special_tokens` will not do: it splits the template's tokens too, and misses those not flagged special.
        """
        backend = self._tokenizer.backend_tokenizer
        plain = Tokenizer(backend.model)
        plain.normalizer, plain.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        aliases = {spelling: f"<{_MARK}{number}>" for number, spelling in self.by_id.items()}
        names = {number: aliases.get(each.content, each.content) for number, each in self._added.items()}
        options = ("single_word", "lstrip", "rstrip", "normalized")
        plain.add_tokens(
            [
                AddedToken(names[number], **{option: getattr(each, option) for option in options})
                for number, each in self._added.items()
            ]
        )
        return plain, aliases, {plain.token_to_id(name): number for number, name in names.items()}


def is_escaped(text: str) -> bool:
    return _MARK in text


def unescaped(text: str) -> str:
    return text.replace(_MARK, "")


def _is_markup(spelling: str, template: str) -> bool:
    """Return whether an added token that is not flagged as special is markup. Words and white space are not."""
    has_signs = re.search(r"[^\w\s]", spelling)
    opening = spelling.replace("</", "<", 1)  # A template may name only one tag of a pair, as in split('</think>').
    is_used = opening in template or opening.replace("<", "</", 1) in template
    return bool(_CONTROL_SHAPE.fullmatch(spelling) or (has_signs and is_used))
