"""Every rollout is an episode, recorded in token ids. Write an `Environment`, or for full control an `Agent`."""

from hpo.agents.agent import Agent, SingleTurnAgent, register_agent
from hpo.agents.command import CommandAgent
from hpo.agents.conversation import Chat, Transcript
from hpo.agents.environment import Environment, Step
from hpo.agents.episode import Episode, LimitReached, Limits
from hpo.agents.tool_agent import ToolAgent
from hpo.agents.trajectory import Row, Trajectory, Turn
from hpo.data.dataset import Prompt
from hpo.engines.engine import Generation, SamplingParams, StopReason
from hpo.tools import ToolError
from hpo.tools.functions import function_tool

__all__ = [
    "Agent",
    "Chat",
    "CommandAgent",
    "Environment",
    "Episode",
    "Generation",
    "LimitReached",
    "Limits",
    "Prompt",
    "Row",
    "SamplingParams",
    "SingleTurnAgent",
    "Step",
    "StopReason",
    "ToolAgent",
    "ToolError",
    "Trajectory",
    "Transcript",
    "Turn",
    "function_tool",
    "register_agent",
]
