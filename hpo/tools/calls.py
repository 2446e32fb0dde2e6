"""A model's mistakes in calling tools, and shortening the tools' replies."""

from hpo.syntax import Malformed, Reply, ToolCall
from hpo.syntax.built_in.hermes import Hermes


class ToolError(Exception):
    """A mistake by the model, which is shown the message and goes on. Any other exception fails the episode."""


def calls_in(reply: Reply) -> list[ToolCall | ToolError]:
    return [ToolError(call.advice) if isinstance(call, Malformed) else call for call in reply.calls]


def read_calls(reply: str) -> list[ToolCall | ToolError]:
    """Return each complete call in Hermes' syntax. `Chat.parse` reads the model's own."""
    return calls_in(Hermes().parse(reply))


def shorten(text: str, limit: int, side: str) -> str:
    """Keep `limit` characters of the text. As in verl, `side` names the part that stays; `middle` keeps both ends."""
    if len(text) <= limit:
        return text
    head = {"left": limit, "right": 0, "middle": limit // 2}[side]
    return f"{text[:head]}...(truncated)...{text[len(text) - (limit - head) :]}"
