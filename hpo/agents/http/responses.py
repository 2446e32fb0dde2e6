"""OpenAI's /v1/responses."""

import re
from collections.abc import Iterator
from itertools import count
from typing import Any

from hpo.agents.http.api import ON_POLICY, OPENAI_LABELS, Api, Json, event, openai_most_calls, tool_schema
from hpo.agents.http.fields import Fields
from hpo.agents.http.request import Answer, ApiError, ClientMessage, ImageUrl, Request, add_message, call_of

_ITEMS = ("message", "reasoning", "function_call", "function_call_output")
_OWN_ID = re.compile(r"(?:rs|msg|fc)_([0-9a-f]{24})(?:_\d+)?$")


class Responses(Api):
    def read(self, body: Fields) -> Request:
        given = body.need("input", str, list)
        messages = [ClientMessage("user", (given,))] if isinstance(given, str) else _messages(body.objects("input"))
        text = body.object("text")
        overridden = body.among("temperature", "top_p", "reasoning") | text.among("verbosity")
        for tool in (tools := body.objects("tools")):
            tool.choice("type", ["function"])
        previous = body.get("previous_response_id", str)
        request = Request(
            model=body.get("model", str) or "",
            messages=messages,
            tools=[tool_schema(tool, "parameters", overridden) for tool in tools],
            instructions=body.get("instructions", str) or "",
            follows=previous and previous.removeprefix("resp_"),
            max_tokens=body.count("max_output_tokens"),
            most_calls=openai_most_calls(body),
            is_streamed=bool(body.get("stream", bool)),
            overridden=overridden,
        )
        text.only(ON_POLICY, format={"type": "text"})
        # Reasoning comes in plain text, which a client can send back as it would the encrypted form.
        if any(each != "reasoning.encrypted_content" for each in body.get("include", list) or ()):
            raise body.error("include", "is not supported: the endpoint returns text alone.")
        body.only("the endpoint returns text alone", top_logprobs=0)
        body.only("the endpoint answers each request as it is", truncation="disabled", background=False)
        body.refuse_others(*OPENAI_LABELS, "stream_options")
        self._tools, self._numbers = body.get("tools") or [], count()
        return request

    def whole(self, answer: Answer) -> Json:
        self._id = answer.id
        # The Agents SDK raises on an incomplete response. A limit of the run's is no reason to fail its episode.
        is_cut = answer.finish == "max_tokens"
        return self._response("incomplete" if is_cut else "completed") | {
            "output": [*_output(answer)],
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "usage": {
                "input_tokens": answer.prompt_tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": answer.sampled_tokens,
                "output_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
                "total_tokens": answer.prompt_tokens + answer.sampled_tokens,
            },
        }

    def opening(self, answer_id: str, prompt_tokens: int) -> str:
        self._id = answer_id
        return self._event("created", response=self._response("in_progress")) + self.keep_alive()

    def keep_alive(self) -> str:
        return self._event("in_progress", response=self._response("in_progress"))

    def rest(self, answer: Answer) -> Iterator[str]:
        response = self.whole(answer)
        for index, item in enumerate(response["output"]):
            is_call, place = item["type"] == "function_call", {"item_id": item["id"], "output_index": index}
            empty: Json = {"status": "in_progress", **({"arguments": ""} if is_call else {"content": []})}
            yield self._event("output_item.added", output_index=index, item=item | empty)
            if is_call:
                arguments = item["arguments"]
                yield self._event("function_call_arguments.delta", **place, delta=arguments)
                yield self._event("function_call_arguments.done", **place, name=item["name"], arguments=arguments)
            else:
                yield from self._part_events(item["content"][0], place | {"content_index": 0})
            yield self._event("output_item.done", output_index=index, item=item)
        yield self._event(response["status"], response=response)

    def failure(self, error: ApiError) -> str:
        # The API's own event has the fields at the top, and the SDK raises only for one that has `error`.
        fields = self.error(error)
        return event({**fields["error"], **fields, "type": "error", "sequence_number": next(self._numbers)}, "error")

    def _part_events(self, part: Json, place: Json) -> Iterator[str]:
        more: Json = {"logprobs": []} if part["type"] == "output_text" else {}
        yield self._event("content_part.added", **place, part=part | {"text": ""})
        yield self._event(f"{part['type']}.delta", **place, **more, delta=part["text"])
        yield self._event(f"{part['type']}.done", **place, **more, text=part["text"])
        yield self._event("content_part.done", **place, part=part)

    def _event(self, kind: str, **fields: Any) -> str:
        name = f"response.{kind}"
        return event({"type": name, "sequence_number": next(self._numbers), **fields}, name)

    def _response(self, status: str) -> Json:
        request = self.request
        return {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self.created,
            "model": request.model,
            "status": status,
            "error": None,
            "output": [],
            "instructions": request.instructions or None,
            "previous_response_id": request.follows and f"resp_{request.follows}",
            "tools": self._tools,
            "tool_choice": "none" if request.most_calls == 0 else "auto",
            "parallel_tool_calls": request.most_calls != 1,
        }


def _output(answer: Answer) -> Iterator[Json]:
    message, done = answer.message, {"status": "completed"}
    if message.reasoning:
        content = [{"type": "reasoning_text", "text": message.reasoning}]
        yield {"type": "reasoning", "id": f"rs_{answer.id}", "summary": [], "content": content, **done}
    if message.text or not message.calls:
        part = {"type": "output_text", "text": message.text, "annotations": [], "logprobs": []}
        yield {"type": "message", "id": f"msg_{answer.id}", "role": "assistant", "content": [part], **done}
    for number, call in enumerate(message.calls):
        fields = {"call_id": call.id, "name": call.name, "arguments": call.arguments}
        yield {"type": "function_call", "id": f"fc_{answer.id}_{number}", **fields, **done}


def _messages(items: list[Fields]) -> list[ClientMessage]:
    """Join the assistant's items into turns. The ids of hpo's own say which answer they are from."""
    messages, turn_id = list[ClientMessage](), None
    for item in items:
        message, own = _item(item), _OWN_ID.match(item.get("id", str) or "")
        last = messages[-1] if messages else ClientMessage("")
        is_next = own[1] != turn_id if own and turn_id else bool(last.text and (message.text or message.reasoning))
        if is_next:
            messages.append(message)
        else:
            add_message(messages, message)
        turn_id = own and own[1]
    return messages


def _item(item: Fields) -> ClientMessage:
    match item.choice("type", _ITEMS, default="message"):
        case "reasoning":
            return ClientMessage("assistant", (), "".join(part.need("text", str) for part in item.objects("content")))
        case "function_call":
            named = (item.need("call_id", str), item.need("name", str), item.need("arguments", str))
            return ClientMessage("assistant", calls=(call_of(*named, item.path("arguments")),))
        case "function_call_output":
            return ClientMessage("tool", _parts(item, "output", "tool"), call_id=item.need("call_id", str))
    role = item.choice("role", ("system", "developer", "user", "assistant")).replace("developer", "system")
    return ClientMessage(role, _parts(item, "content", role))


def _parts(item: Fields, name: str, role: str) -> tuple[str | ImageUrl, ...]:
    if isinstance(content := item.need(name, str, list), str):
        return (content,)
    kinds = ["input_text", "output_text", *["input_image"] * (role != "assistant")]
    return tuple(
        part.image("image_url") if part.choice("type", kinds) == "input_image" else part.need("text", str)
        for part in item.objects(name)
    )
