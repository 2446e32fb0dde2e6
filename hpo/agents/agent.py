"""An agent decides what the model sees at each turn of an episode."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hpo.agents.trajectory import Trajectory
from hpo.data.dataset import Prompt
from hpo.seeding import derive_seed
from hpo.workers.rollout.engine import Engine, Generation, GenerationRequest, SamplingParams


class Episode:
    """One attempt at one prompt. It records whatever is generated through it."""

    def __init__(self, prompt: Prompt, engine: Engine, params: SamplingParams, group: str, number: int) -> None:
        self.prompt = prompt
        self.params = params
        self.trajectory = Trajectory()
        self._engine, self._group, self._number = engine, group, number

    async def generate(self, context: Sequence[int] | np.ndarray, **changes: Any) -> Generation:
        """Sample the next turn after these ids, with `changes` to the sampling parameters."""
        turn = len(self.trajectory.turns)
        seed = derive_seed(self.params.seed, self._group, self._number, turn)
        request = GenerationRequest(
            request_id=f"{self._group}/{self._number}/{turn}",
            prompt_ids=np.asarray(context, dtype=np.int64),
            params=replace(self.params, **{"seed": seed, **changes}),
            group=self._group,
        )
        generation = await self._engine.generate(request)
        self.trajectory.add_turn(request.prompt_ids, generation)
        return generation


class Agent(ABC):
    """One instance runs many episodes at once."""

    @abstractmethod
    async def run(self, episode: Episode) -> Trajectory:
        """Play the episode to its end, and return its trajectory."""


class SingleTurnAgent(Agent):
    async def run(self, episode: Episode) -> Trajectory:
        await episode.generate(episode.prompt.token_ids)
        return episode.trajectory
