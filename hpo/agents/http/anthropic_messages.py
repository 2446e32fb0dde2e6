"""Anthropic's /v1/messages."""

import json
from collections.abc import Iterator
from typing import Any

from hpo.agents.http.api import ON_POLICY, Api, Json, event, tool_schema
from hpo.agents.http.fields import Fields
from hpo.agents.http.request import Answer, ApiError, ClientMessage, ImageUrl, Request, add_message, call_of

_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large", 500: "api_error"}
_STOP_REASONS = {"end": "end_turn", "calls": "tool_use", "stop_string": "stop_sequence"}
_SIGNATURE = "unsigned"  # Clients drop a thinking block that has none.


class AnthropicMessages(Api):
    def read(self, body: Fields) -> Request:
        body.need("messages", list)
        messages = [ClientMessage("system", parts)] if any(parts := _parts(body, "system")) else []
        for message in (each for given in body.objects("messages") for each in _messages(given)):
            add_message(messages, message)
        is_prefilled = bool(messages) and messages[-1].role == "assistant" and not messages[-1].calls
        prefill = messages.pop().text if is_prefilled else ""
        output, choice = body.object("output_config"), body.object("tool_choice")
        overridden = body.among("temperature", "top_p", "top_k", "thinking") | output.among("effort")
        for tool in (tools := body.objects("tools")):
            tool.choice("type", ["custom"], default="custom")
        most_calls = 1 if choice.get("disable_parallel_tool_use", bool) else None
        request = Request(
            model=body.get("model", str) or "",
            messages=messages,
            tools=[tool_schema(tool, "input_schema", overridden) for tool in tools],
            prefill=prefill,
            max_tokens=body.count("max_tokens"),
            stop=body.stop_strings("stop_sequences"),
            most_calls=0 if choice.choice("type", ["auto", "none"], default="auto") == "none" else most_calls,
            is_streamed=bool(body.get("stream", bool)),
            overridden=overridden,
        )
        # A client that has not asked for thinking takes the first block for the text.
        self._shows_thinking = body.object("thinking").get("type", str) not in (None, "disabled")
        output.only(ON_POLICY, format=None)
        output.refuse_others()
        body.refuse_others("cache_control", "inference_geo", "metadata", "service_tier")
        return request

    def whole(self, answer: Answer) -> Json:
        filled = {"content": [*self._blocks(answer)], **_ending(answer), "usage": _usage(answer)}
        return self._message(answer.id, answer.prompt_tokens) | filled

    def opening(self, answer_id: str, prompt_tokens: int) -> str:
        return _event("message_start", message=self._message(answer_id, prompt_tokens))

    def keep_alive(self) -> str:
        return _event("ping")

    def rest(self, answer: Answer) -> Iterator[str]:
        for index, block in enumerate(self._blocks(answer)):
            if block["type"] == "tool_use":
                empty: Json = {"input": {}}
                deltas = [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
            else:
                empty = {name: "" for name in block if name != "type"}
                deltas = [{"type": f"{name}_delta", name: block[name]} for name in empty]
            yield _event("content_block_start", index=index, content_block=block | empty)
            yield from (_event("content_block_delta", index=index, delta=delta) for delta in deltas)
            yield _event("content_block_stop", index=index)
        yield _event("message_delta", delta=_ending(answer), usage=_usage(answer))
        yield _event("message_stop")

    @staticmethod
    def error(error: ApiError) -> Json:
        kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(error)}}

    def _message(self, answer_id: str, prompt_tokens: int) -> Json:
        return {
            "id": f"msg_{answer_id}",
            "type": "message",
            "role": "assistant",
            "model": self.request.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": prompt_tokens, "output_tokens": 0},
        }

    def _blocks(self, answer: Answer) -> Iterator[Json]:
        message = answer.message
        if message.reasoning and self._shows_thinking:
            yield {"type": "thinking", "thinking": message.reasoning, "signature": _SIGNATURE}
        if message.text or not message.calls:
            yield {"type": "text", "text": message.text}
        for call in message.calls:
            yield {"type": "tool_use", "id": call.id, "name": call.name, "input": json.loads(call.arguments)}


def _event(kind: str, **fields: Any) -> str:
    return event({"type": kind, **fields}, kind)


def _ending(answer: Answer) -> Json:
    return {"stop_reason": _STOP_REASONS.get(answer.finish, "max_tokens"), "stop_sequence": answer.stop_string}


def _usage(answer: Answer) -> Json:
    return {"input_tokens": answer.prompt_tokens, "output_tokens": answer.sampled_tokens}


def _messages(message: Fields) -> Iterator[ClientMessage]:
    """Yield a message for each of an assistant's blocks, or each tool's result and then the rest of a user's."""
    role, content = message.choice("role", ["user", "assistant", "system"]), message.need("content", str, list)
    if isinstance(content, str) or not content:
        yield ClientMessage(role, (content or "",))
        return
    own = list[str | ImageUrl]()
    kinds = ["text", *(["thinking", "tool_use"] if role == "assistant" else ["image", "tool_result"])]
    for block in message.objects("content"):
        match block.choice("type", kinds):
            case "thinking":
                yield ClientMessage(role, (), block.need("thinking", str))
            case "tool_use":
                named = (block.need("id", str), block.need("name", str), block.need("input"))
                yield ClientMessage(role, calls=(call_of(*named, block.path("input")),))
            case "tool_result":
                yield ClientMessage("tool", _parts(block, "content"), call_id=block.need("tool_use_id", str))
            case _:
                own.append(_part(block))
    if own:
        yield ClientMessage(role, tuple(own))


def _parts(holder: Fields, name: str) -> tuple[str | ImageUrl, ...]:
    content = holder.get(name, str, list)
    return (content,) if isinstance(content, str) else tuple(map(_part, holder.objects(name)))


def _part(block: Fields) -> str | ImageUrl:
    if block.choice("type", ["text", "image"]) == "text":
        return block.need("text", str)
    source = block.object("source")
    if source.choice("type", ["base64", "url"]) == "url":
        return source.image("url")
    return ImageUrl(f"data:{source.need('media_type', str)};base64,{source.need('data', str)}")
