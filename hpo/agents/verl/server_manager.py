"""The `server_manager` of a verl agent loop. It samples for one episode, and remembers each sample's context."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from hpo.agents.episode import Episode
from hpo.agents.verl.chat_tokens import ChatTokens
from hpo.attention.prefix_tree import shared_start
from hpo.engines.engine import Generation, StopReason
from hpo.errors import ConfigError

_HARMLESS = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0, "n": 1, "ignore_eos": False}
_ALWAYS_SO = ("logprobs", "include_stop_str_in_output", "no_stop_trim", "skip_special_tokens", "detokenize")


@dataclass(kw_only=True)
class TokenOutput:
    token_ids: list[int]
    log_probs: list[float] | None = None
    routed_experts: Any = None
    stop_reason: str | None = None
    num_preempted: int | None = None
    extra_fields: dict[str, Any] = field(default_factory=dict)


class Sampling(NamedTuple):
    context: np.ndarray
    generation: Generation


class ServerManager:
    def __init__(self, episode: Episode) -> None:
        self._episode, self.samplings = episode, list[Sampling]()
        self._last_context = np.empty(0, np.int64)

    @cached_property
    def chat_tokens(self) -> ChatTokens:
        return ChatTokens(self._episode)

    async def generate(
        self,
        request_id: str,
        *,
        prompt_ids: list[int],
        sampling_params: dict[str, Any],
        image_data: list[Any] | None = None,
        video_data: Any = None,
        audio_data: Any = None,
        **hints: Any,
    ) -> TokenOutput:
        context = np.array(prompt_ids, dtype=np.int64)
        if video_data or audio_data or (image_data and context.min() >= 0):
            raise ConfigError(
                "An agent loop passes media that its prompt_ids do not show. hpo takes only images, and their ids must "
                "come from the loop's apply_chat_template or ct_ methods."
            )
        self._last_context = context
        self._episode.check_turn(len(self.earlier_turns()))
        generation = await self._episode.sample(context, **self._changes(sampling_params))
        self.samplings.append(Sampling(context, generation))
        return TokenOutput(
            token_ids=generation.token_ids.tolist(),
            log_probs=generation.log_probs.tolist(),
            stop_reason="aborted" if generation.stop_reason == StopReason.ABORT else "completed",
        )

    def earlier_turns(self) -> list[Sampling]:
        """Return the samples that the last request goes on from. A judge's is not among them."""
        return [sampling for sampling, _ in samples_in(self.samplings, self._last_context)]

    def _changes(self, asked: dict[str, Any]) -> dict[str, Any]:
        changes, own = dict[str, Any](), self._episode.params
        for name, value in asked.items():
            if value is None or name in _ALWAYS_SO or (name in _HARMLESS and value == _HARMLESS[name]):
                continue
            if name == "stop_token_ids":
                value = own.stop_token_ids | {*value}
            elif name == "stop":
                value = (*own.stop, *([value] if isinstance(value, str) else value))
            elif name in ("max_tokens", "max_new_tokens"):
                name, value = "max_tokens", max(value, 1)
            elif name not in ("temperature", "top_p", "top_k", "seed"):
                raise ConfigError(f"An agent loop asks for sampling_params[{name!r}]={value!r:.60}, which hpo lacks.")
            changes[name] = value
        return changes


def samples_in(samplings: list[Sampling], ids: np.ndarray) -> list[tuple[Sampling, int]]:
    """Return the samples that stand in `ids` after their own contexts, each with the length of its part there."""
    best: dict[int, tuple[Sampling, int]] = {}
    for sampling in sorted(samplings, key=lambda each: len(each.generation.token_ids)):
        start, own = len(sampling.context), sampling.generation.token_ids
        # Of several samples for one context, the loop has kept the one that matches furthest.
        if np.array_equal(sampling.context, ids[:start]):
            length = shared_start(own, ids[start:])
            if length > (best[start][1] if start in best else 0):
                best[start] = sampling, length
    return [best[start] for start in sorted(best)]
