"""How each family of models writes its reasoning and its tool calls."""

from hpo.syntax import built_in  # noqa: F401 (they register themselves)
from hpo.syntax.choosing import syntax_name
from hpo.syntax.syntax import Malformed, Reply, Syntax, ToolCall, register_syntax

__all__ = ["Malformed", "Reply", "Syntax", "ToolCall", "register_syntax", "syntax_name"]
