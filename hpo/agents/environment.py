"""An environment answers the model turn by turn, and knows nothing of tokens."""

import copy
import inspect
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import asdict
from types import MethodType
from typing import TYPE_CHECKING, Any, NamedTuple, Union, cast

from hpo.agents.agent import Agent
from hpo.agents.chat_log import Message
from hpo.agents.conversation import Chat, Transcript
from hpo.agents.episode import Episode, LimitReached
from hpo.agents.tool_session import ToolSession, checked_schemas
from hpo.config.agent_schema import MultiTurnConfig
from hpo.config.schema import Config
from hpo.data.dataset import Prompt
from hpo.data.image_cells import is_pil_image
from hpo.data.tool_use import merged_tools
from hpo.errors import ConfigError
from hpo.sandbox import Sandbox
from hpo.tools.calls import calls_in
from hpo.tools.functions import FunctionTool, is_marked
from hpo.tools.loading import load_tools

if TYPE_CHECKING:
    from PIL.Image import Image

Observation = Union[str, "Image", Message, list[Message], None]


class Step(NamedTuple):
    observation: Observation = None  # May be None only when `done` is true.
    reward: float = 0.0
    done: bool = False
    info: Mapping[str, Any] | None = None  # Logged with the episode. A later turn's value replaces an earlier one's.


class Environment(ABC):
    """The task that the model acts in, built anew for each episode with `agent.kwargs`. Methods may be plain or async.

    An observation is a message, a list of messages, or a string or a PIL image that stands for one user message.
    A method under `@function_tool` is a tool. A reply that calls tools gets their results, and does not reach `step`.
    """

    raw_text = False  # If True, observations are appended as raw text, and must bring any role markers themselves.
    gives_rewards = True  # If False, the reward function scores the whole episode instead.

    def reset(self, prompt: Prompt, seed: int) -> Observation | Awaitable[Observation]:
        """Return the first observation, or None to use the row's prompt. A group's episodes get the same seed."""
        return None

    @abstractmethod
    def step(self, action: str) -> Step | Awaitable[Step]:
        """Answer the model's reply."""

    def close(self) -> Awaitable[None] | None:
        """Release the environment's resources. This is called when the episode ends, even after an error."""
        return None


class EnvironmentAgent(Agent):
    def __init__(self, environment: type[Environment], kwargs: Mapping[str, Any], takes_tools: bool = False) -> None:
        """With `takes_tools`, the environment has the tools under `multi_turn` beside its own."""
        self._environment, self._kwargs, self._takes_tools = environment, kwargs, takes_tools
        self.gives_rewards = environment.gives_rewards
        self._tools: dict[str, Any] = {}
        self._schemas: list[dict[str, Any]] = []
        self._settings = MultiTurnConfig()

    def prepare(self, config: Config, tokenizer: Any) -> None:
        self._settings = config.actor_rollout_ref.rollout.multi_turn
        # The schemas are needed before there is an instance, so the class stands in for one.
        methods = (each for _, each in inspect.getmembers(self._environment, is_marked))
        own = [FunctionTool(MethodType(each, self._environment)) for each in methods]
        if own and self._environment.raw_text:
            raise ConfigError(f"{self._environment.__name__} has tools, which need a chat. Set raw_text = False.")
        named = self._settings if self._takes_tools else MultiTurnConfig()
        self._tools = load_tools(named, Sandbox(**asdict(config.sandbox)), own)
        self._schemas = checked_schemas(self._tools, config, tokenizer)

    def prompt_tools(self) -> Sequence[dict[str, Any]]:
        return self._schemas

    async def run(self, episode: Episode) -> None:
        environment = await episode.call(self._environment, **self._kwargs)
        async with AsyncExitStack() as opened:
            opened.push_async_callback(episode.call, environment.close)
            if not self._tools:
                return await self._play(environment, episode, None)
            tools = {name: self._bound(tool, environment) for name, tool in self._tools.items()}
            session = ToolSession(tools, self._settings, episode, opened)
            with suppress(LimitReached):
                await self._play(environment, episode, session)
            await session.finish()

    def _bound(self, tool: Any, environment: Environment) -> Any:
        """Return the tool for this episode, which for a method is that of the episode's own environment."""
        if getattr(method := getattr(tool, "function", None), "__self__", None) is not self._environment:
            return tool
        bound = copy.copy(tool)
        bound.function = MethodType(cast(MethodType, method).__func__, environment)
        return bound

    async def _action(self, talk: Chat | Transcript, episode: Episode, tools: ToolSession | None) -> str:
        """Return the model's next reply that calls no tool."""
        reply = await talk.reply()
        while tools and isinstance(talk, Chat) and (calls := calls_in(talk.parse(reply))):
            if self.gives_rewards:
                episode.reward(0.0)  # Otherwise an episode of calls alone would go to the reward function.
            episode.check_limits()
            talk.messages += await tools.answer(calls)
            reply = await talk.reply()
        return reply

    async def _play(self, environment: Environment, episode: Episode, tools: ToolSession | None) -> None:
        opening = await episode.call(environment.reset, episode.prompt, episode.seed)
        talk: Chat | Transcript
        if environment.raw_text:
            talk = Transcript(episode, None if opening is None else _text(opening))
        else:
            schemas = merged_tools(self._schemas, episode.prompt.tools) if tools else None
            talk = Chat(episode, None if opening is None else _messages(opening), schemas)
        while True:
            step = await episode.call(environment.step, await self._action(talk, episode, tools))
            if not isinstance(step, tuple) or len(step) not in (3, 4):
                raise TypeError(f"step must return Step(observation, reward, done, info), not {step!r:.200}")
            step = Step(*step)
            if self.gives_rewards:
                episode.reward(step.reward)
            elif step.reward:
                raise ValueError("step returned a reward, and the environment has gives_rewards = False.")
            episode.trajectory.extras |= step.info or {}
            if step.done:
                return
            if isinstance(talk, Chat):
                talk.messages += _messages(step.observation)
            else:
                talk.add(_text(step.observation))


def _text(observation: Any) -> str:
    if not isinstance(observation, str):
        raise TypeError(f"With raw_text, an observation must be a string, not {observation!r:.200}")
    return observation


def _messages(observation: Any) -> list[Message]:
    if isinstance(observation, str):
        return [{"role": "user", "content": observation}]
    if is_pil_image(observation):
        return [{"role": "user", "content": [{"type": "image", "image": observation}]}]
    messages = observation if isinstance(observation, list) else [observation]
    if not messages or not all(isinstance(each, dict) and {"role", "content"} <= each.keys() for each in messages):
        raise TypeError(f"An observation must be a string, or messages with role and content, not {observation!r:.200}")
    return messages
