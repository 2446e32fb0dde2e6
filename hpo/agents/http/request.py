"""A request and its answer in hpo's own form, which the three APIs are translated to and from."""

import json
import secrets
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from hpo.syntax.syntax import as_json

OVERFLOW = "context_length_exceeded"
# "max_tokens" is the request's own cap, and "run_limit" one of the run's.
Finish = Literal["end", "calls", "stop_string", "max_tokens", "run_limit"]


class ApiError(Exception):
    """A request that fails, with what each API needs to say so in its own form."""

    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code


class ImageUrl(NamedTuple):
    url: str


class Call(NamedTuple):
    id: str
    name: str
    arguments: str  # A JSON object.


class ClientMessage(NamedTuple):
    role: str
    parts: tuple[str | ImageUrl, ...] = ()
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    call_id: str = ""  # In a tool's message, the call that it answers.

    @property
    def text(self) -> str:
        texts = (part for part in self.parts if isinstance(part, str))
        return ("" if self.role == "assistant" else "\n").join(texts)

    @property
    def has_images(self) -> bool:
        return any(isinstance(part, ImageUrl) for part in self.parts)

    def normalised(self) -> tuple[Any, ...]:
        """Return what clients leave as it is. They drop reasoning, trim text, and write arguments and ids anew."""
        calls = ((call.name, json.dumps(json.loads(call.arguments), sort_keys=True)) for call in self.calls)
        return self.role, self.parts if self.has_images else self.text.strip(), *calls


@dataclass
class Request:
    model: str
    messages: list[ClientMessage]
    tools: list[dict[str, Any]] = field(default_factory=list)
    instructions: str = ""  # A system message that a later request does not inherit.
    follows: str | None = None  # The id of the answer whose history comes before `messages`.
    prefill: str = ""
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    most_calls: int | None = None
    is_streamed: bool = False
    overridden: dict[str, Any] = field(default_factory=dict)  # What the client asks for, and the run decides.


@dataclass(frozen=True)
class Answer:
    id: str
    message: ClientMessage
    finish: Finish
    stop_string: str | None
    prompt_tokens: int
    sampled_tokens: int
    reasoning_tokens: int


def new_id(prefix: str) -> str:
    return f"{prefix}{secrets.token_hex(12)}"


def call_of(call_id: str, name: str, arguments: Any, param: str) -> Call:
    """Return a call of the client's history, whose arguments are an object or its JSON text."""
    try:
        value = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise ApiError(f"{param} must be a JSON object.", param)
    return Call(call_id, name, as_json(value))


def add_message(messages: list[ClientMessage], message: ClientMessage) -> None:
    """Append a message, or merge it into an assistant's message before it, for the APIs that split a turn."""
    if messages and (last := messages[-1]).role == message.role == "assistant":
        merged = (last.parts + message.parts, last.reasoning + message.reasoning, last.calls + message.calls)
        messages[-1] = ClientMessage("assistant", *merged)
    else:
        messages.append(message)
