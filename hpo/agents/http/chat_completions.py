"""OpenAI's /v1/chat/completions."""

from collections.abc import Iterator

from hpo.agents.http.api import ON_POLICY, OPENAI_LABELS, Api, Json, event, openai_most_calls, tool_schema
from hpo.agents.http.fields import Fields
from hpo.agents.http.request import Answer, ApiError, Call, ClientMessage, ImageUrl, Request, call_of

_ROLES = ("system", "developer", "user", "assistant", "tool")
_FINISH_REASONS = {"calls": "tool_calls", "max_tokens": "length", "run_limit": "length"}


class ChatCompletions(Api):
    def read(self, body: Fields) -> Request:
        body.need("messages", list)
        overridden = body.among("temperature", "top_p", "top_k", "seed", "reasoning_effort", "verbosity")
        for tool in (tools := body.objects("tools")):
            tool.choice("type", ["function"])
        caps = filter(None, [body.count("max_completion_tokens"), body.count("max_tokens")])
        request = Request(
            model=body.get("model", str) or "",
            messages=[_message(each) for each in body.objects("messages")],
            tools=[tool_schema(tool.object("function"), "parameters", overridden) for tool in tools],
            max_tokens=min(caps, default=None),
            stop=body.stop_strings("stop"),
            most_calls=openai_most_calls(body),
            is_streamed=bool(body.get("stream", bool)),
            overridden=overridden,
        )
        self._streams_usage = body.object("stream_options").get("include_usage", bool)
        body.only("send a request for each reply", n=1)
        body.only("the endpoint returns text alone", logprobs=False, top_logprobs=0, modalities=["text"])
        body.only(ON_POLICY, frequency_penalty=0, presence_penalty=0, repetition_penalty=1, logit_bias={})
        body.only(ON_POLICY, response_format={"type": "text"})
        body.refuse_others(*OPENAI_LABELS)
        return request

    def whole(self, answer: Answer) -> Json:
        self._id = answer.id
        choice = {"index": 0, "message": as_message(answer.message), "logprobs": None, "finish_reason": _finish(answer)}
        return self._frame("chat.completion") | {"choices": [choice], "usage": _usage(answer)}

    def opening(self, answer_id: str, prompt_tokens: int) -> str:
        self._id = answer_id
        return self._delta({"role": "assistant", "content": ""})

    def keep_alive(self) -> str:
        return self._delta({})

    def rest(self, answer: Answer) -> Iterator[str]:
        message = answer.message
        if message.reasoning:
            yield self._delta({"reasoning_content": message.reasoning})
        if message.text:
            yield self._delta({"content": message.text})
        for index, call in enumerate(message.calls):
            yield self._delta({"tool_calls": [{"index": index, **_as_call(call)}]})
        yield self._delta({}, _finish(answer))
        if self._streams_usage:
            yield event(self._frame("chat.completion.chunk") | {"choices": [], "usage": _usage(answer)})
        yield "data: [DONE]\n\n"

    def failure(self, error: ApiError) -> str:
        return event(self.error(error))

    def _frame(self, kind: str) -> Json:
        return {"id": f"chatcmpl-{self._id}", "object": kind, "created": self.created, "model": self.request.model}

    def _delta(self, delta: Json, finish_reason: str | None = None) -> str:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
        return event(self._frame("chat.completion.chunk") | {"choices": [choice]})


def as_message(message: ClientMessage) -> Json:
    result: Json = {"role": message.role, "content": message.text or (None if message.calls else "")}
    others = {
        "reasoning_content": message.reasoning,
        "tool_calls": [*map(_as_call, message.calls)],
        "tool_call_id": message.call_id,
    }
    return result | {name: value for name, value in others.items() if value}


def _as_call(call: Call) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _finish(answer: Answer) -> str:
    return _FINISH_REASONS.get(answer.finish, "stop")


def _usage(answer: Answer) -> Json:
    return {
        "prompt_tokens": answer.prompt_tokens,
        "completion_tokens": answer.sampled_tokens,
        "total_tokens": answer.prompt_tokens + answer.sampled_tokens,
        "completion_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
    }


def _message(message: Fields) -> ClientMessage:
    role, content = message.choice("role", _ROLES), message.get("content", str, list)
    message.only("a message holds text, images and tool_calls", function_call=None, audio=None)
    parts = (content,) if isinstance(content, str) else tuple(_part(each, role) for each in message.objects("content"))
    if role != "assistant":
        message.need("content")
        return ClientMessage(role.replace("developer", "system"), parts, call_id=message.get("tool_call_id", str) or "")
    reasoning = message.get("reasoning_content", str) or message.get("reasoning", str) or ""
    return ClientMessage(role, parts, reasoning, tuple(map(_call, message.objects("tool_calls"))))


def _part(part: Fields, role: str) -> str | ImageUrl:
    kind = part.choice("type", ["text", "refusal"] if role == "assistant" else ["text", "image_url"])
    if kind != "image_url":
        return part.need(kind, str)
    return part.image(kind) if isinstance(part.get(kind), str) else part.object(kind).image("url")


def _call(call: Fields) -> Call:
    call.choice("type", ["function"], default="function")
    function = call.object("function")
    arguments = function.get("arguments", str, dict) or {}
    return call_of(call.get("id", str) or "", function.need("name", str), arguments, function.path("arguments"))
