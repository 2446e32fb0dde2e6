"""Wrappers that make an episode look like vLLM's classes, as OpenRLHF's agents expect."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from hpo.agents import Episode, Generation
from hpo.agents.splicing import decode, reply_and_ending


@dataclass(slots=True)
class SamplingParams:
    """One episode's sampling parameters. Setting an unsupported attribute raises an error instead of being ignored."""

    max_tokens: int | None
    temperature: float
    top_p: float
    top_k: int
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = field(default_factory=list)
    include_stop_str_in_output: bool = False  # Affects only the text. The ids always include the stop string.
    skip_special_tokens: bool = False
    logprobs: int | None = 1  # The sampled token's log-prob is always returned.

    @classmethod
    def of(cls, episode: Episode) -> "SamplingParams":
        own = episode.params
        return cls(own.max_tokens, own.temperature, own.top_p, own.top_k, list(own.stop))


class EngineHandle:
    """The `llm_engine` of one episode. It records what it has sampled, so that only sampled tokens are trained."""

    def __init__(self, episode: Episode) -> None:
        self._episode = episode
        self._sampled: list[tuple[np.ndarray, Generation]] = []
        self.prompt = decode(episode.tokenizer, episode.prompt.token_ids)

    def encode(self, text: str) -> list[int]:
        if text == self.prompt:
            return self._episode.prompt.token_ids.tolist()
        return self._episode.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    async def generate(self, token_ids: Sequence[int], sampling_params: Any) -> Any:
        return await self._request(self._episode.sample, token_ids, sampling_params)

    async def next_turn(self, token_ids: Sequence[int], sampling_params: Any) -> Any:
        """Generate as `generate` does, but as a turn that counts toward the episode's limits."""
        return await self._request(self._episode.generate, token_ids, sampling_params)

    async def _request(self, method: Any, token_ids: Sequence[int], params: Any) -> Any:
        own, context = self._episode.params, np.array(token_ids, dtype=np.int64)
        if np.array_equal(context, self._episode.prompt.token_ids):
            context = self._episode.prompt.token_ids  # Share the array, so the group stores it once.
        stops = [params.stop] if isinstance(params.stop, str) else list(params.stop or ())
        generation = await method(
            context,
            max_tokens=own.max_tokens if params.max_tokens is None else params.max_tokens,
            stop=stops,
            stop_token_ids=own.stop_token_ids | frozenset(params.stop_token_ids or ()),
            **{name: getattr(params, name) for name in ("temperature", "top_p", "top_k")},
        )
        self._sampled.append((context, generation))
        ids, text = generation.token_ids.tolist(), reply_and_ending(self._episode, generation)[0]
        if params.skip_special_tokens:
            text = self._episode.tokenizer.decode(ids, skip_special_tokens=True)
        for stop in () if params.include_stop_str_in_output else stops:
            text = text.partition(stop)[0]
        pairs = zip(ids, generation.log_probs.tolist(), strict=True)
        log_probs = [{token: SimpleNamespace(logprob=value)} for token, value in pairs]
        output = SimpleNamespace(
            token_ids=ids, text=text, logprobs=log_probs, finish_reason=generation.stop_reason.value
        )
        return SimpleNamespace(prompt_token_ids=list(token_ids), outputs=[output])

    def take_sampled(self, before: np.ndarray, action: np.ndarray) -> tuple[np.ndarray, Generation]:
        """Remove and return the context and the recorded generation that starts with `action`, cut to that action."""
        length = len(action)
        fitting = [n for n, (_, each) in enumerate(self._sampled) if np.array_equal(each.token_ids[:length], action)]
        if not fitting:
            raise ValueError(
                f"The action at token {len(before)} is not what llm_engine.generate returned. "
                "Put its token_ids in observation_tokens as they are, without tokenising its text again."
            )
        context, whole = self._sampled.pop(max(fitting, key=lambda n: np.array_equal(self._sampled[n][0], before)))
        return context, replace(whole, **{name: getattr(whole, name)[:length] for name in _PER_TOKEN})


_PER_TOKEN = ("token_ids", "log_probs", "versions")
