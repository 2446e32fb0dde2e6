"""An agent's handle on one attempt at one prompt: it samples, records, and keeps to the limits."""

import inspect
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple, Protocol

import numpy as np

from hpo.agents.chat_log import ChatLog
from hpo.agents.trajectory import GenerationAtTemperature, Trajectory
from hpo.background import OwnThread
from hpo.config.redaction import MASK
from hpo.data.dataset import Prompt
from hpo.data.rendering import PromptRenderer
from hpo.engines.engine import Engine, Generation, GenerationRequest, SamplingParams, StopReason
from hpo.errors import ConfigError, EngineError, HpoError, user_traceback
from hpo.images.token_ids import by_key, pictures_in
from hpo.seeding import derive_seed

Ids = Sequence[int] | np.ndarray
# How the endpoint words `LimitReached`. LangChain knows an overflow by "prompt is too long".
REFUSAL = "The prompt is too long: the episode has reached the limit on"


class LimitReached(BaseException):
    """Ends an episode, which is scored as it stands. It is a BaseException so that `except Exception` misses it."""


class EpisodeFailed(Exception):
    """Fails an episode with a message that needs no traceback."""


class Access(NamedTuple):
    base_url: str
    api_key: str


class Server(Protocol):
    def admit(self, episode: "Episode") -> Access: ...

    def revoke(self, key: str) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Limits:
    turns: float = math.inf
    response_tokens: float = math.inf  # Transcript length: sampled tokens plus observations between turns.
    context_tokens: float = math.inf  # Length of any one request to the engine, response included.
    # Time in the agent's own code. Time in the engine does not count, since it depends on the queue and on pauses.
    seconds: float = math.inf
    row_tokens: float = math.inf  # Length of a turn plus its context, which are trained as one row.


@dataclass(eq=False)
class Episode:
    prompt: Prompt
    _engine: Engine
    params: SamplingParams  # Its `max_tokens` limits a single turn.
    group: str
    number: int  # The episode's index within its group.
    limits: Limits = Limits()
    renderer: PromptRenderer | None = None
    draw: int = 0  # How many groups were drawn before this episode's, in this run or this validation.
    is_validation: bool = False
    wants_experts: bool = False  # Whether its turns are trained with the experts that the engine chose.
    server: Server | None = None

    def __post_init__(self) -> None:
        self.trajectory, self.chat_log = Trajectory(images=by_key(self.prompt.images)), ChatLog()
        self._run_temperature = self.params.temperature
        self.engine_failure: HpoError | None = None  # Recorded here, so that an agent cannot swallow the error.
        self.thread = OwnThread()
        self.was_refused = False  # Whether a limit has ruled out the endpoint's last request.
        self.abandon: Callable[[], object] = lambda: None  # Cancels the agent.
        self.last_words: Callable[[], str] = lambda: ""  # What to add to the message if the agent hangs.
        self._access: Access | None = None
        self._access_lock, self._has_ended = threading.Lock(), False
        self._requests, self._waiting, self._turns_under_way = count(), 0, 0
        self._left_engine_at, self._own_seconds = time.monotonic(), 0.0

    @property
    def tokenizer(self) -> Any:
        assert self.renderer is not None
        return self.renderer.tokenizer

    @property
    def seed(self) -> int:
        """Return the environment's seed. A group's episodes share it, so that they are compared on the same problem."""
        return derive_seed(self.params.seed, self.group) % 2**32

    @property
    def base_url(self) -> str:
        """Return the address at which an OpenAI client plays this episode. For Anthropic's, leave out the /v1."""
        return self._admitted().base_url

    @property
    def api_key(self) -> str:
        """Return the key that tells the endpoint which episode a request belongs to. It ends with the episode."""
        return self._admitted().api_key

    async def generate(self, context: Ids, observed: Ids | None = None, **changes: Any) -> Generation:
        """Sample and record the next turn after `context`. `changes` override the sampling parameters.

        If the context does not extend the last turn's, `observed` gives its new ids. By default they are inferred.
        """
        ids = np.asarray(context, dtype=np.int64)
        self.check_limits()
        new = self.trajectory.new_in(ids, None if observed is None else np.asarray(observed, dtype=np.int64))
        room, turns = min(self._room_after(new), self.limits.row_tokens - len(ids)), len(self.trajectory.turns)
        self._turns_under_way += 1
        try:
            generation = await self._sample(ids, changes, room, is_turn=True)
        finally:
            self._turns_under_way -= 1
        if len(self.trajectory.turns) > turns:  # A turn that ran beside this one has changed the transcript.
            return self.add_turn(ids, generation, at_most=None if observed is None else new)
        self.trajectory.add_turn(ids, generation, new)
        return generation

    def add_turn(
        self,
        context: np.ndarray,
        generation: Generation,
        trained: np.ndarray | None = None,
        at_most: np.ndarray | None = None,
    ) -> Generation:
        """Record a sample as a turn, and return it as far as the limits have room for it.

        `trained` marks which of its tokens to train. Those past the end of the marks are left out.
        What the context has observed is inferred, and is `at_most` those ids.
        """
        new = self.trajectory.new_in(context)
        if at_most is not None:
            new = min(new, self.trajectory.new_in(context, at_most), key=len)
        if (room := min(self._room_after(new), self.limits.row_tokens - len(context))) < 1:
            raise self._reached("length")
        length = int(min(room, len(generation.token_ids if trained is None else trained)))
        if length < len(generation.token_ids):
            kept = {name: getattr(generation, name)[:length] for name in ("token_ids", "log_probs", "versions")}
            generation = replace(generation, **kept, stop_reason=StopReason.LENGTH)
        turn = self.trajectory.add_turn(context, generation, new)
        if trained is not None:
            self.trajectory.rows[turn.row].sampled[turn.end - length : turn.end] = trained[:length]
        return generation

    async def sample(self, context: Ids, **changes: Any) -> Generation:
        """Sample without recording a turn, as for a judge or a simulated user. Only the context limit applies."""
        return await self._sample(np.asarray(context, dtype=np.int64), changes, math.inf, is_turn=False)

    def reward(self, value: float) -> None:
        """Add to the last turn's reward."""
        if not self.trajectory.turns:
            raise ValueError("A reward belongs to a turn, and this episode has none yet.")
        turn = self.trajectory.turns[-1]
        turn.reward = (turn.reward or 0.0) + float(value)

    async def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Await an async function, or run a plain one on this episode's own thread, so it blocks no other episode."""
        bound = partial(function, *args, **kwargs)
        result = bound() if inspect.iscoroutinefunction(function) else await self.thread.run(bound)
        return await result if inspect.isawaitable(result) else result

    def check_limits(self) -> None:
        """Raise `LimitReached` if the limits rule out another turn, whatever its context would be."""
        self.check_turn(len(self.trajectory.turns) + self._turns_under_way)

    def check_turn(self, earlier_turns: int) -> None:
        """Do as `check_limits` does, for an agent that counts its turns itself."""
        if earlier_turns >= self.limits.turns:
            raise self._reached("turns")
        if self.trajectory.length_with() >= self.limits.response_tokens:
            raise self._reached("length")
        if earlier_turns and self._own_seconds + self.seconds_since_engine() >= self.limits.seconds:
            raise self._reached("time")

    def has_room_for(self, text: str, is_observed: bool = True) -> bool:
        """Return False if the text is too long for any context or, as an observation, for the rest of the response.

        Only about as much of it is tokenised as would fit, so a text that is just over a limit may pass.
        """
        assert self.renderer is not None
        left = self.limits.response_tokens - self.trajectory.length_with() if is_observed else math.inf
        return not self.renderer.is_far_over(text, min(left, self.limits.context_tokens))

    def check_room(self, text: str, is_observed: bool = True) -> None:
        """Raise `LimitReached` if the limits rule out another turn with this text, without tokenising all of it."""
        self.check_limits()
        if not self.has_room_for(text, is_observed):
            raise self._reached("length")

    def seconds_since_engine(self) -> float:
        return 0.0 if self._waiting else time.monotonic() - self._left_engine_at

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Keep the time in this block out of the agent's time limits, as that in the engine is."""
        self._own_seconds += self.seconds_since_engine()
        self._waiting += 1
        try:
            yield
        finally:
            self._waiting -= 1
            self._left_engine_at = time.monotonic()

    def end(self) -> None:
        """Revoke the episode's key, which stops its requests."""
        with self._access_lock:
            if self.server and self._access and not self._has_ended:
                self.server.revoke(self._access.api_key)
            self._has_ended = True

    def without_key(self, text: str) -> str:
        return text.replace(self._access.api_key, MASK) if self._access else text

    def _admitted(self) -> Access:
        with self._access_lock:
            if self._access is None:
                if self.server is None or self._has_ended:
                    raise RuntimeError("An episode has an endpoint only while a run is playing it.")
                self._access = self.server.admit(self)
            return self._access

    def _room_after(self, observed: np.ndarray) -> float:
        return self.limits.response_tokens - self.trajectory.length_with() - len(observed)

    def _reached(self, limit: str) -> LimitReached:
        self.trajectory.limit = limit
        return LimitReached(limit)

    async def _sample(self, context: np.ndarray, changes: dict[str, Any], room: float, is_turn: bool) -> Generation:
        room = min(room, self.limits.context_tokens - len(context), self.params.max_tokens)
        if room < 1:
            raise self._reached("length")
        images = pictures_in(context, self.trajectory.images)
        if images and not self._engine.takes_images:
            raise ConfigError(f"{self.prompt.place}: the episode has images, and the engine does not set takes_images.")
        turn = next(self._requests)
        seed = derive_seed(self.params.seed, self.group, self.number, turn)
        params = replace(self.params, **{"seed": seed, **changes})
        if not 0 <= params.temperature < math.inf:
            raise ValueError(f"temperature must be 0 or a number above it, not {params.temperature!r}.")
        stop = (params.stop,) if isinstance(params.stop, str) else tuple(params.stop)
        request = GenerationRequest(
            request_id=f"{self.group}/{self.number}/{turn}",
            prompt_ids=context,
            params=replace(params, max_tokens=int(min(params.max_tokens, room)), stop=stop),
            group=self.group,
            episode=f"{self.group}/{self.number}" if is_turn else None,
            may_go_on=is_turn and len(self.trajectory.turns) + 1 < self.limits.turns,
            wants_experts=self.wants_experts,  # An agent that builds its own trajectory may train any of its samples.
            images=images,
        )
        try:
            with self.waiting():
                generation = await self._engine.generate(request)
            _check_experts(request, generation)
        except HpoError as error:
            self.engine_failure = error
            raise
        except Exception as error:
            self.engine_failure = EngineError(f"Generation failed for {self.prompt.place}:\n{user_traceback(error)}")
            raise self.engine_failure from error
        if params.temperature == self._run_temperature:
            return generation
        parts = {part.name: getattr(generation, part.name) for part in fields(Generation)}
        # Greedy decoding has no distribution to learn, so engines and the trainer both use log-probs at temperature 1.
        return GenerationAtTemperature(**parts, temperature=params.temperature or 1.0)


def _check_experts(request: GenerationRequest, generation: Generation) -> None:
    if not (request.wants_experts and len(generation.token_ids)):
        return
    tokens, experts = len(request.prompt_ids) + len(generation.token_ids) - 1, generation.experts
    if experts is None:
        raise EngineError(
            "The engine does not report the experts that it chose (Generation.experts), and "
            "actor_rollout_ref.actor.router_replay.mode=R3 needs them. R2 works with any engine."
        )
    if experts.ndim != 3 or len(experts) != tokens or experts.dtype.kind != "i":
        raise EngineError(
            f"The engine's experts must be signed integers of shape [{tokens} tokens, layers, experts per token], "
            f"and are {experts.dtype} of shape {list(experts.shape)}."
        )
