"""verl's `ToolParser`, on top of hpo's syntaxes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from hpo.agents.splicing import decode
from hpo.config.verl_aliases import canonical_value
from hpo.registry import SYNTAXES
from hpo.syntax import syntax_name
from hpo.syntax.choosing import AUTO, FORMAT_KEY
from hpo.syntax.syntax import as_json


@dataclass(kw_only=True)
class FunctionCall:
    name: str
    arguments: str  # JSON.
    tool_call_id: str | None = None


class ToolParser:
    _registered: ClassVar[dict[str, type["ToolParser"]]] = {}

    def __init__(self, tokenizer: Any, name: str = AUTO) -> None:
        self.tokenizer = tokenizer
        self._syntax = SYNTAXES.get(syntax_name(tokenizer.chat_template, canonical_value(FORMAT_KEY, name)))()

    @classmethod
    def get_tool_parser(cls, name: str, tokenizer: Any) -> "ToolParser":
        return cls._registered[name](tokenizer) if name in cls._registered else ToolParser(tokenizer, name)

    @classmethod
    def register(cls, name: str) -> Callable[[type["ToolParser"]], type["ToolParser"]]:
        def decorate(parser: type[ToolParser]) -> type[ToolParser]:
            cls._registered[name] = parser
            return parser

        return decorate

    @property
    def stop_token_ids(self) -> list[int]:
        return []  # Every request already stops at the syntax's own.

    async def extract_tool_calls(self, responses_ids: list[int], tools: Any = None) -> tuple[str, list[FunctionCall]]:
        """Return the reply's text without its calls, and its valid calls."""
        text = decode(self.tokenizer, responses_ids).removesuffix(self.tokenizer.eos_token or "")
        reply = self._syntax.parse(text, tools or ())
        return reply.prose, [FunctionCall(name=name, arguments=as_json(each)) for name, each in reply.valid_calls]
