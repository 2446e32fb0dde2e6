"""Everything is an episode, in token ids. A single response is the episode of the simplest agent."""

from hpo.agents.agent import Agent, Episode, SingleTurnAgent
from hpo.agents.trajectory import Row, Trajectory, Turn
from hpo.workers.rollout.engine import Generation, SamplingParams, StopReason

__all__ = [
    "Agent",
    "Episode",
    "Generation",
    "Row",
    "SamplingParams",
    "SingleTurnAgent",
    "StopReason",
    "Trajectory",
    "Turn",
]
