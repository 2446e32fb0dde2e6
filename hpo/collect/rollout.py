"""The controller's side of generation: playing a prompt's episodes, and keeping the engine's weights current."""

import asyncio
import math
import time
from collections.abc import Awaitable, Coroutine, Iterable, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from torch import Tensor

from hpo.agents import Agent, Episode, Limits, Trajectory
from hpo.agents.agent import SingleTurnAgent
from hpo.agents.choosing import Agents
from hpo.agents.http.endpoint import Endpoint
from hpo.agents.playing import play
from hpo.background import BackgroundLoop
from hpo.batch.experts import share_in_group
from hpo.batch.groups import Group, Sample
from hpo.collect.places import Places
from hpo.config.schema import Config
from hpo.data.dataset import Prompt
from hpo.data.rendering import PromptRenderer
from hpo.engines import Engine, SamplingParams
from hpo.errors import HpoError
from hpo.rewards.scoring import Scorer
from hpo.runtime.cpu_tuning import release_cpu_threads
from hpo.runtime.stopping import StopRequest
from hpo.tracking.logger import Metrics

Result = TypeVar("Result")
_LEAST_PATIENCE_SECONDS = 5  # A busy event loop is not a blocked one.
_STOP_CHECK_SECONDS = 0.2
_PROBE_TOKENS = 8
_LEAST_CONCURRENCY = 1024


@dataclass(frozen=True)
class _SamplingSettings:
    """What differs between training's episodes and validation's."""

    name: str
    params: SamplingParams
    n: int
    baseline: bool = False
    wants_experts: bool = False


class Rollout:
    """Owns the event loop on which the engine and all episodes run, beside the training loop's thread."""

    def __init__(
        self,
        config: Config,
        engine: Engine,
        agents: Agents,
        scorer: Scorer,
        end_token_ids: frozenset[int],
        renderer: PromptRenderer | None = None,
    ) -> None:
        self.engine, self.scorer, self.stop = engine, scorer, StopRequest()
        self._loop = BackgroundLoop("hpo-rollout")
        self._agents, self._renderer, self._limits = agents, renderer, _limits(config)
        self._config = rollout = config.actor_rollout_ref.rollout
        self._endpoint = Endpoint(rollout.agent.endpoint, config.actor_rollout_ref.model.path or "hpo", self._loop)
        self._shares_devices = not config.engine_has_own_pool
        self._keeps_chats = config.kind == "generate"
        self._samples_may_pause = config.async_training.partial_rollout
        self._generating: set[asyncio.Future[Any]] = set()
        self._places = Places(rollout.agent.max_concurrency or _default_concurrency(config))
        self._probe: Future[Sample] | None = None
        self._is_paused = False
        # The engine's weights and their version.
        self._latest: tuple[Iterable[Mapping[str, Tensor]], int] | None = None
        end_token_ids |= renderer.turn_end_ids if renderer else frozenset()
        params = SamplingParams(
            max_tokens=min(config.data.max_response_length, rollout.agent.max_turn_tokens or 2**62),
            temperature=rollout.temperature,
            top_p=rollout.top_p,
            top_k=rollout.top_k,
            stop_token_ids=frozenset(rollout.stop_token_ids) | (frozenset() if rollout.ignore_eos else end_token_ids),
            stop=tuple(rollout.stop),
            seed=config.trainer.seed,
        )
        own = rollout.val_kwargs
        changed = replace(params, temperature=own.temperature if own.do_sample else 0, top_p=own.top_p, top_k=own.top_k)
        self._training = _SamplingSettings(
            "train", params, rollout.n, config.needs_greedy_baseline, config.engine_reports_experts
        )
        self._validation = _SamplingSettings("val", changed, own.n)

    async def play(
        self, draw: int, prompt: Prompt | Awaitable[Prompt], validation_scorer: Scorer | None = None
    ) -> Group:
        """Play a group of episodes, and score it if the manager takes single groups. `draw` seeds their sampling."""
        sampling = self._validation if validation_scorer else self._training
        uid, n = f"{sampling.name}-{draw}", sampling.n
        generating = asyncio.create_task(self._play_group(uid, draw, prompt, sampling))
        self._generating.add(generating)
        generating.add_done_callback(self._generating.discard)
        samples = await generating
        share_in_group(samples)
        group = Group(uid, samples[:n], samples[n] if sampling.baseline else None, time.perf_counter())
        await (validation_scorer or self.scorer).score_if_group_scope(group)
        return group

    async def _play_group(
        self, uid: str, draw: int, loading: Prompt | Awaitable[Prompt], sampling: _SamplingSettings
    ) -> list[Sample]:
        prompt = loading if isinstance(loading, Prompt) else await loading
        agent, n = self._agents.for_row(prompt.fields), sampling.n
        settings = [sampling.params] * n + [replace(sampling.params, temperature=0)] * sampling.baseline
        shared = (self._limits, self._renderer, draw, sampling is self._validation)
        # A group starts whole, since its episodes may wait for each other. A lone request holds nothing while it waits.
        async with nullcontext() if type(agent) is SingleTurnAgent else self._places.taken(len(settings)):
            episodes = [
                Episode(
                    prompt,
                    self.engine,
                    each,
                    uid,
                    number,
                    *shared,
                    sampling.wants_experts and number < n,
                    self._endpoint,
                )
                for number, each in enumerate(settings)
            ]
            return await asyncio.gather(*(self._play_one(agent, episode) for episode in episodes))

    async def _play_one(self, agent: Agent, episode: Episode) -> Sample:
        played = await play(agent, episode, self._config.agent.timeout)
        sample = Sample(episode.group, episode.prompt, played.trajectory, error=played.error)
        sample.failed_part = "agent" if played.error else "reward"
        if self._keeps_chats:
            sample.chat = played.trajectory.info.get("messages") or episode.chat_log.shown
        sample.add_extras(played.trajectory.extras)
        return sample

    def start_probe(self, step: int, prompt: Prompt) -> Future[Sample]:
        """Start to sample a few tokens after the prompt, as training would, with no agent and no reward."""

        async def sample() -> Sample:
            limits = replace(self._limits, turns=1)
            episode = Episode(prompt, self.engine, self._training.params, f"probe-{step}", 0, limits)
            episode.wants_experts = self._training.wants_experts
            await episode.generate(prompt.token_ids, max_tokens=_PROBE_TOKENS)
            return Sample(episode.group, prompt, episode.trajectory)

        self._probe = self._loop.submit(sample())
        return self._probe

    def agent_metrics(self, groups: Sequence[Group], validation: bool) -> Metrics:
        by_agent: dict[Agent, list[list[Trajectory]]] = {}
        for group in groups:
            if group.usable:
                agent = self._agents.for_row(group.samples[0].prompt.fields)
                by_agent.setdefault(agent, []).append([sample.trajectory for sample in group.usable])
        return {
            name: value for agent, own in by_agent.items() for name, value in agent.metrics(own, validation).items()
        }

    def wait_for(self, coroutine: Coroutine[Any, Any, Result], may_stop: bool = True) -> Result:
        """Run something on the event loop."""
        return self.wait_for_result(self._loop.submit(coroutine), may_stop)

    def wait_for_result(self, future: Future[Result], may_stop: bool = True) -> Result:
        """Wait for something on the event loop. Raises if an agent blocks that, since no time limit works then."""
        release_cpu_threads()  # An engine in this process needs them.
        seconds = self._config.agent.timeout
        deadline = time.monotonic() + seconds
        while True:
            is_done = wait([future], _STOP_CHECK_SECONDS).done
            if may_stop:
                self.stop.check()
            if is_done:
                return future.result()
            if time.monotonic() > deadline:
                self._check_loop_turns(seconds)
                deadline = time.monotonic() + seconds

    def _check_loop_turns(self, seconds: float) -> None:
        if place := self._loop.blocked_at(max(seconds, _LEAST_PATIENCE_SECONDS)):
            raise HpoError(
                f"Async code has held up all episodes for over {seconds:g} s without awaiting, here:\n{place}\n"
                "Make it a plain function: an environment's and a tool's run on a thread of their own."
            )

    def abandon_episodes(self) -> None:
        self._loop.cancel_all()

    def suspend(self) -> None:
        """Pause the engine, so that training has the devices and the weights. An engine on its own pool goes on."""
        if self._shares_devices and not self._is_paused:
            self._pause()
            if self._config.free_cache_engine:
                self._loop.run(self.engine.sleep())

    def make_room(self) -> None:
        """Suspend the engine for a pass between two updates, unless it has no actor to give it its weights back."""
        if self._latest:
            self.suspend()

    def resume(self) -> None:
        """Undo `make_room`. It is called only when there is something to generate, since waking costs a weight sync."""
        if self._is_paused and self._latest and self._config.free_cache_engine:
            self.resume_with(*self._latest)
        elif self._is_paused:
            self._loop.run(self.engine.resume())
            self._is_paused = False

    def resume_with(self, weights: Iterable[Mapping[str, Tensor]], version: int) -> None:
        if not self._is_paused:
            self._pause()
        elif self._config.free_cache_engine:
            self._loop.run(self.engine.wake())
        self._loop.run(self.engine.load_weights(weights, version))
        self._loop.run(self.engine.resume())
        self._is_paused, self._latest = False, (weights, version)

    def _pause(self) -> None:
        async def pause() -> None:
            if self._generating and not self._samples_may_pause:
                await asyncio.wait(self._generating)
            await self.engine.pause()

        if self._probe and not self._probe.done():  # Otherwise the engine would have to wake just for the probe.
            self.wait_for_result(self._probe, may_stop=False)
        self.wait_for(pause(), may_stop=False)
        self._is_paused = True

    def close(self) -> None:
        try:
            if self._loop.cancel_all():
                self._endpoint.close()
                self._loop.run(self.engine.close())
        finally:
            self._loop.close()


def _default_concurrency(config: Config) -> int:
    """Return enough episodes to fill the engines while half of them are in their environments."""
    rollout, trainer = config.actor_rollout_ref.rollout, config.trainer
    return max(_LEAST_CONCURRENCY, 2 * rollout.max_num_seqs * trainer.nnodes * (trainer.n_gpus_per_node or 8))


def _limits(config: Config) -> Limits:
    rollout, data = config.actor_rollout_ref.rollout, config.data
    own, answers = rollout.multi_turn.max_assistant_turns, rollout.multi_turn.max_user_turns
    return Limits(
        turns=min(own or math.inf, math.inf if answers is None else answers + 1),
        response_tokens=data.max_response_length,
        context_tokens=config.context_length,
        row_tokens=config.longest_row,
        seconds=rollout.agent.max_seconds or math.inf,
    )
