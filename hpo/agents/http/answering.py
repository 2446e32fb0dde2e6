"""Answering a client's request with a turn of its episode."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from hpo.agents.chat_renderer import ChatRenderer, missing_part
from hpo.agents.episode import REFUSAL, Episode, LimitReached
from hpo.agents.http.chat_completions import as_message
from hpo.agents.http.history import History, Thread
from hpo.agents.http.request import OVERFLOW, Answer, ApiError, Call, ClientMessage, Finish, Request, new_id
from hpo.agents.splicing import Context, Sampled, Splicer, decode, reply_and_ending
from hpo.background import in_daemon_thread
from hpo.engines.engine import Generation, StopReason
from hpo.errors import HpoError
from hpo.syntax import Reply
from hpo.syntax.syntax import as_json

_ROLLOUT = "actor_rollout_ref.rollout"
_LIMITS = {
    "turns": f"its turns ({_ROLLOUT}.multi_turn.max_assistant_turns)",
    "length": "its tokens (data.max_prompt_length and data.max_response_length)",
    "time": f"its time ({_ROLLOUT}.agent.max_seconds)",
}


class _Prepared(NamedTuple):
    history: list[ClientMessage]  # What a request that follows this one inherits.
    thread: Thread
    renderer: ChatRenderer
    splicer: Splicer
    text: str  # Without the prefill.


class Answering:
    def __init__(self, episode: Episode, splits_reasoning: bool) -> None:
        assert episode.renderer is not None
        self._episode, self._renderer, self._splits_reasoning = episode, episode.renderer, splits_reasoning
        self._history = History(episode)
        self._by_tools: dict[str, tuple[ChatRenderer, Splicer]] = {}
        self._answered: dict[str, list[ClientMessage]] = {}

    async def count_tokens(self, request: Request) -> int:
        text = (await self._prepared(request)).text + request.prefill
        return len((await in_daemon_thread(lambda: self._renderer.encode_texts([text])))[0])

    async def answer(self, request: Request, answer_id: str, on_start: Callable[[int], None]) -> Answer:
        """Sample and record a turn. `on_start` is told the context's length."""
        episode, prepared = self._episode, await self._prepared(request)
        episode.trajectory.limit, episode.was_refused = None, False  # The client may have shortened its history.
        try:
            episode.check_limits()
            prefill = self._renderer.control_tokens.escape(request.prefill, self._renderer.control_tokens.unflagged)
            text = prepared.text + missing_part(prefill, prepared.text)
            context = prepared.splicer.context(text, [*prepared.thread.sampled.values()], lambda _: True)
            on_start(len(ids := context.ids))
            changes: dict[str, Any] = {"stop": (*episode.params.stop, *request.stop)}
            changes |= {"max_tokens": request.max_tokens} if request.max_tokens else {}
            generation = await episode.generate(ids, self._observed(prepared, context, prefill), **changes)
        except LimitReached as limit:
            raise ApiError(f"{REFUSAL} {_LIMITS[str(limit)]}.", "messages", code=OVERFLOW) from None
        sent, stop_string = self._record(request, prepared, context, generation)
        self._answered[answer_id] = history = [*prepared.history, sent]
        turns = len(episode.trajectory.turns)
        episode.trajectory.info |= {"messages": [*map(as_message, history)], "num_turns": 2 * turns}
        if request.prefill:
            sent = sent._replace(parts=(sent.text.removeprefix(request.prefill),))
        sampled = len(generation.token_ids)
        finish: Finish = "calls" if sent.calls else "stop_string" if stop_string else "end"
        if generation.stop_reason != StopReason.STOP and not stop_string:
            finish = "max_tokens" if sampled == request.max_tokens else "run_limit"
        thought = min(len(self._renderer.encode_part(sent.reasoning)), sampled) if sent.reasoning else 0
        return Answer(answer_id, sent, finish, stop_string, len(ids), sampled, thought)

    async def _prepared(self, request: Request) -> _Prepared:
        if request.follows is not None and request.follows not in self._answered:
            raise ApiError("previous_response_id names no response of this episode.", "previous_response_id")
        messages = [*self._answered.get(request.follows or "", ()), *request.messages]
        if not messages:
            raise ApiError("The request has no messages.", "messages")
        try:
            history = await self._history.read(messages)
            thread = self._history.thread(await self._history.read(_with_one_system(request.instructions, history)))
            if (key := as_json(request.tools)) not in self._by_tools:
                escapes = self._renderer.escapes_control_tokens
                tools = self._renderer.control_tokens.escape(request.tools) if escapes else request.tools
                self._by_tools[key] = ChatRenderer(self._episode, tools), Splicer(self._episode, request.tools)
            renderer, splicer = self._by_tools[key]
            text = renderer.text_of(thread.messages)
        except (HpoError, ValueError) as error:
            raise ApiError(str(error), "messages") from None
        except Exception as error:  # A template is a program, and may raise anything.
            raise ApiError(f"The model's chat template refuses these messages: {error}", "messages") from None
        return _Prepared(history, thread, renderer, splicer, text)

    def _observed(self, prepared: _Prepared, context: Context, prefill: str) -> np.ndarray | None:
        """Return the ids that the request adds to the transcript, or None if the episode must infer them."""
        messages, sampled = prepared.thread.messages, prepared.thread.sampled
        if not sampled:
            return None
        if prepared.thread.node.is_answered:
            return np.empty(0, np.int64)
        if context.observed is not None:
            return context.observed
        last = max(sampled)
        rest = prepared.renderer.text_after_reply(messages[:last], messages[last + 1 :], prefill)
        return None if rest is None else prepared.splicer.observed(sampled[last].ending, rest)

    def _record(
        self, request: Request, prepared: _Prepared, context: Context, generation: Generation
    ) -> tuple[ClientMessage, str | None]:
        """Add the reply to the history, and return it as the client sees it, with the stop string that ended it."""
        (said, ending), ids = reply_and_ending(self._episode, generation), generation.token_ids
        stop_string = min((each for each in request.stop if each in said), key=said.index, default=None)
        text = said = said.partition(stop_string)[0] if stop_string else said
        if stop_string:  # The client never sees it, so later contexts get only the tokens before it.
            ending, ids = "", ids[: self._tokens_within(said, ids)]
            text = decode(self._episode.tokenizer, ids.tolist())
        prepared.renderer.record_reply(request.prefill, said, ids.tolist())
        sampled: Sampled = context.followed_by(prepared.renderer.record_reply("", text, ids.tolist()), ending, ids)
        reads_calls = bool(request.tools) and request.most_calls != 0
        before = "" if request.prefill else prepared.text  # A prefill is an answer, even if the template opens <think>.
        reply = self._renderer.syntax.parse(request.prefill + said, request.tools, before, reads_calls)
        reply = _with_calls_up_to(reply, request.most_calls)
        calls = tuple(Call(new_id("call_"), name, as_json(arguments)) for name, arguments in reply.valid_calls)
        content, reasoning = (reply.content, reply.reasoning) if self._splits_reasoning else (reply.prose, "")
        sent = ClientMessage("assistant", (content,), reasoning, calls)
        self._history.add(prepared.thread, sent, reply, sampled)
        return sent, stop_string

    def _tokens_within(self, text: str, ids: np.ndarray) -> int:
        """Return how many leading tokens lie inside the text."""

        def decoded(count: int) -> str:
            return decode(self._episode.tokenizer, ids[:count].tolist())

        count = bisect_left(range(len(ids)), True, key=lambda place: len(decoded(place + 1)) > len(text))
        while not text.startswith(decoded(count)):  # The last of them may end inside a character.
            count -= 1
        return count


def _with_calls_up_to(reply: Reply, most: int | None) -> Reply:
    return (
        reply if most is None or len(reply.valid_calls) <= most else replace(reply, calls=(*reply.valid_calls[:most],))
    )


def _with_one_system(instructions: str, messages: list[ClientMessage]) -> list[ClientMessage]:
    """Merge the system messages at the start, since many templates take only one."""
    messages = [ClientMessage("system", (instructions,)), *messages] if instructions else messages
    count = next((place for place, each in enumerate(messages) if each.role != "system"), len(messages))
    if count < 2:
        return messages
    return [ClientMessage("system", tuple(part for each in messages[:count] for part in each.parts)), *messages[count:]]
