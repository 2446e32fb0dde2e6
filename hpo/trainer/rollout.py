"""The controller's side of generation: playing a prompt's episodes, and keeping the engine's weights current."""

import asyncio
import time
from collections.abc import Iterable, Mapping
from dataclasses import replace

from torch import Tensor

from hpo.agents import Agent, Episode
from hpo.background import BackgroundLoop
from hpo.config.schema import Config
from hpo.data.dataset import Prompt
from hpo.errors import EngineError, HpoError, user_traceback
from hpo.trainer.groups import Group, Sample
from hpo.trainer.scoring import Scorer
from hpo.workers.rollout import Engine, SamplingParams


class Rollout:
    """Owns the event loop on which the engine and all episodes run, beside the training loop's thread."""

    def __init__(
        self, config: Config, engine: Engine, agent: Agent, scorer: Scorer, end_token_ids: frozenset[int]
    ) -> None:
        self.engine, self.scorer = engine, scorer
        self.loop = BackgroundLoop("hpo-rollout")
        self._agent = agent
        self._config = rollout = config.actor_rollout_ref.rollout
        self.training_params = SamplingParams(
            max_tokens=config.data.max_response_length,
            temperature=rollout.temperature,
            top_p=rollout.top_p,
            top_k=rollout.top_k,
            stop_token_ids=frozenset(rollout.stop_token_ids) | (frozenset() if rollout.ignore_eos else end_token_ids),
            stop=tuple(rollout.stop),
            seed=config.trainer.seed,
        )
        validation = rollout.val_kwargs
        temperature = validation.temperature if validation.do_sample else 0
        self.validation_params = replace(
            self.training_params, temperature=temperature, top_p=validation.top_p, top_k=validation.top_k
        )

    async def play(
        self,
        uid: str,
        prompt: Prompt,
        params: SamplingParams,
        n: int,
        baseline: bool = False,
        scorer: Scorer | None = None,
    ) -> Group:
        """A group of `n` episodes, scored if the manager takes single groups. Their noise depends on `uid`."""
        if self._config.max_model_len is not None:
            params = replace(
                params, max_tokens=min(params.max_tokens, self._config.max_model_len - len(prompt.token_ids))
            )
        settings = [params] * n + [replace(params, temperature=0)] * baseline
        episodes = [Episode(prompt, self.engine, each, uid, number) for number, each in enumerate(settings)]
        samples = await asyncio.gather(*(self._play_one(uid, episode) for episode in episodes))
        group = Group(uid, samples[:n], samples[n] if baseline else None, time.perf_counter())
        await (scorer or self.scorer).score_if_group_scope(group)
        return group

    async def _play_one(self, uid: str, episode: Episode) -> Sample:
        try:
            trajectory = await self._agent.run(episode)
        except HpoError:
            raise
        except (Exception, SystemExit) as error:
            raise EngineError(f"Generation failed for {episode.prompt.place}:\n{user_traceback(error)}") from error
        sample = Sample(uid, episode.prompt, trajectory, extras=dict(trajectory.extras))
        if not any(row.sampled.any() for row in trajectory.rows):
            sample.error = "The episode ended before any token was sampled."
        elif (rewards := trajectory.turn_rewards()) is not None:
            sample.accept(rewards)
        return sample

    def suspend(self) -> None:
        """Leave the device, and the weights that the engine may share, to training."""
        self.loop.run(self.engine.pause())
        if self._config.free_cache_engine:
            self.loop.run(self.engine.sleep())

    def resume_with(self, weights: Iterable[Mapping[str, Tensor]], version: int) -> None:
        if self._config.free_cache_engine:
            self.loop.run(self.engine.wake())
        self.loop.run(self.engine.load_weights(weights, version))
        self.loop.run(self.engine.resume())

    def close(self) -> None:
        try:
            self.loop.cancel_all()
            self.loop.run(self.engine.close())
        finally:
            self.loop.close()
