"""From an HTTP request to an episode's session, and back."""

import asyncio
import hashlib
import json
import logging
from collections.abc import Mapping
from typing import Any

from aiohttp import web

from hpo.agents.http.anthropic_messages import AnthropicMessages
from hpo.agents.http.api import Api
from hpo.agents.http.chat_completions import ChatCompletions
from hpo.agents.http.fields import Fields
from hpo.agents.http.request import OVERFLOW, Answer, ApiError, Request
from hpo.agents.http.responses import Responses
from hpo.agents.http.session import Exchange, Session
from hpo.agents.structured import check_syntax
from hpo.config.redaction import MASK
from hpo.errors import ConfigError, HpoError

logger = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 5.0
_COUNT_TOKENS = "/v1/messages/count_tokens"
_APIS: dict[str, type[Api]] = {
    "/v1/chat/completions": ChatCompletions,
    "/v1/responses": Responses,
    "/v1/messages": AnthropicMessages,
    _COUNT_TOKENS: AnthropicMessages,
}
_NO_EPISODE = "The API key is not that of an episode that is under way."


class Handler:
    def __init__(self, sessions: Mapping[str, Session], model: str) -> None:
        self._sessions, self._model = sessions, model
        self._said: set[str] = set()

    async def handle(self, http: web.Request) -> web.StreamResponse:
        is_anthropic = "anthropic-version" in http.headers
        kind = _APIS.get(http.path, AnthropicMessages if is_anthropic else ChatCompletions)
        key = ""
        try:
            key = self._key(http)
            if http.method == "GET" and (http.path == "/v1/models" or http.path.startswith("/v1/models/")):
                return web.json_response(self._models(http.path.removeprefix("/v1/models").removeprefix("/")))
            if http.method != "POST" or http.path not in _APIS:
                raise ApiError(f"The endpoint has POST {', '.join(_APIS)} and GET /v1/models.", status=404)
            # A tool may print its environment, and what the model is shown goes to the logs.
            body = (await _body(http)).replace(key.encode(), MASK.encode())
            if not (session := self._sessions.get(key)):
                raise ApiError(_NO_EPISODE, status=401, code="invalid_api_key")
            api = kind(Fields(_json(body)))
            self._check(api.request, session)
            if http.path == _COUNT_TOKENS:
                return web.json_response({"input_tokens": await session.answering.count_tokens(api.request)})
            with session.exchange(api.request, *_identity(http, body)) as exchange:
                return await _respond(http, api, exchange)
        except ApiError as error:
            if session := self._sessions.get(key):
                session.episode.was_refused = error.code == OVERFLOW
            headers = {"x-should-retry": "false"}
            return web.json_response(kind.error(error), status=error.status, headers=headers)

    def _key(self, http: web.Request) -> str:
        for key in (http.headers.get("authorization", "").partition(" ")[2].strip(), http.headers.get("x-api-key", "")):
            if key in self._sessions:
                return key
        raise ApiError(_NO_EPISODE, status=401, code="invalid_api_key")

    def _models(self, name: str) -> dict[str, Any]:
        """Return the list of models, or the one of this name, with the fields of both companies' APIs."""
        model = {"id": name or self._model, "object": "model", "created": 0, "owned_by": "hpo", "type": "model"}
        model |= {"display_name": model["id"], "created_at": "1970-01-01T00:00:00Z"}
        ends = {"first_id": self._model, "last_id": self._model, "has_more": False}
        return model if name else {"object": "list", "data": [model], **ends}

    def _check(self, request: Request, session: Session) -> None:
        """Refuse tools whose calls could not be read, and say once what the run does not let the client choose."""
        params, renderer = session.episode.params, session.episode.renderer
        assert renderer is not None
        try:
            remarks = check_syntax(renderer) if request.tools else []
        except ConfigError as error:
            raise ApiError(f"tools is not supported. {error}", "tools") from None
        for name, value in request.overridden.items():
            if name == "strict":
                remarks.append("The agent asks for strict tools. Sampling is not constrained to their schemas.")
            elif name not in ("temperature", "top_p", "top_k", "seed"):
                remarks.append(f"The agent asks for {name}, which data.apply_chat_template_kwargs overrides.")
            elif value != getattr(params, name):
                remarks.append(f"The agent asks for its own {name}, and the run's overrides it.")
        for remark in remarks:
            if remark not in self._said:
                self._said.add(remark)
                logger.warning(remark)


async def _body(http: web.Request) -> bytes:
    try:
        return await http.read()
    except web.HTTPRequestEntityTooLarge:
        limit = f"{http.client_max_size:,} bytes (actor_rollout_ref.rollout.agent.endpoint.max_body_mb)"
        raise ApiError(f"The request's body is over {limit}.", status=413, code="request_too_large") from None
    except web.RequestPayloadError:
        raise ApiError("The request's body cannot be decoded.") from None


def _json(body: bytes) -> Any:
    try:
        value = json.loads(body)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # A lone surrogate cannot be tokenised.
    except (RecursionError, ValueError) as error:
        raise ApiError(f"The request's body is not valid JSON in UTF-8: {error}") from None
    return value


def _identity(http: web.Request, body: bytes) -> tuple[bytes, bool]:
    """Return what equal requests have in common, and whether the client says that it may have sent this one before."""
    named = http.headers.get("idempotency-key", "")
    digest = hashlib.blake2b(f"{http.path} {named!a} ".encode() + body, digest_size=16).digest()
    return digest, bool(named) or http.headers.get("x-stainless-retry-count", "0") != "0"


async def _respond(http: web.Request, api: Api, exchange: Exchange) -> web.StreamResponse:
    is_streamed = api.request.is_streamed
    # A stream starts late, so that a request that is refused at once gets a status to match.
    is_done = (await asyncio.wait([exchange.task], timeout=KEEP_ALIVE_SECONDS if is_streamed else None))[0]
    answer = _answer(exchange) if is_done else None
    if answer and not is_streamed:
        whole = web.json_response(api.whole(answer))
        await whole.prepare(http)
        await whole.write_eof()  # Here, so that the exchange learns of a failure.
        return whole
    stream = web.StreamResponse(headers={"content-type": "text/event-stream", "cache-control": "no-cache"})
    await stream.prepare(http)
    await stream.write(api.opening(exchange.id, exchange.prompt_tokens).encode())
    while not (await asyncio.wait([exchange.task], timeout=KEEP_ALIVE_SECONDS))[0]:
        await stream.write(api.keep_alive().encode())
    try:
        rest = "".join(api.rest(_answer(exchange)))
    except ApiError as error:
        rest = api.failure(error)
    await stream.write_eof(rest.encode())
    return stream


def _answer(exchange: Exchange) -> Answer:
    if exchange.task.cancelled():
        raise ApiError("The episode has ended.", status=401, code="invalid_api_key")
    try:
        return exchange.task.result()
    except ApiError:
        raise
    except Exception as error:
        raise ApiError(str(error) if isinstance(error, HpoError) else repr(error), status=500) from None
