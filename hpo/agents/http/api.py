"""What the server needs from each API, and the parts that the APIs share."""

import json
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from hpo.agents.http.fields import Fields
from hpo.agents.http.request import Answer, ApiError, Request

Json = dict[str, Any]
ON_POLICY = "a reply must be a plain sample of the policy"
OPENAI_LABELS = (
    "metadata",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
)


class Api(ABC):
    """One exchange in one wire format. A stream is `opening`, any number of `keep_alive`, and `rest` or `failure`."""

    request: Request

    def __init__(self, body: Fields) -> None:
        self.created = int(time.time())
        self.request = self.read(body)

    @abstractmethod
    def read(self, body: Fields) -> Request: ...

    @abstractmethod
    def whole(self, answer: Answer) -> Json: ...

    @abstractmethod
    def opening(self, answer_id: str, prompt_tokens: int) -> str: ...

    @abstractmethod
    def keep_alive(self) -> str:
        """Return an event that says nothing. A comment would not do: LangChain times the chunks that it is given."""

    @abstractmethod
    def rest(self, answer: Answer) -> Iterator[str]: ...

    def failure(self, error: ApiError) -> str:
        return event(self.error(error), "error")

    @staticmethod
    def error(error: ApiError) -> Json:
        kind = "server_error" if error.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def event(data: Json, name: str = "") -> str:
    return f"event: {name}\n" * bool(name) + f"data: {json.dumps(data)}\n\n"


def tool_schema(tool: Fields, parameters_key: str, overridden: dict[str, Any]) -> Json:
    """Return a tool in the form that chat templates take."""
    if tool.get("strict", bool):
        overridden["strict"] = True
    parameters = tool.get(parameters_key, dict) or {"type": "object", "properties": {}}
    named = {"name": tool.need("name", str), "description": tool.get("description", str) or ""}
    return {"type": "function", "function": {**named, "parameters": parameters}}


def openai_most_calls(body: Fields) -> int | None:
    is_parallel = body.get("parallel_tool_calls", bool) is not False
    if body.get("tool_choice") == "none":
        return 0
    body.only(ON_POLICY, tool_choice="auto")
    return None if is_parallel else 1
