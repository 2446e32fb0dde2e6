"""The agent that lets the model call tools, and talk to a simulated user."""

import asyncio
import inspect
import json
import logging
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import asdict
from typing import Any

from hpo.agents.agent import Agent, register_agent
from hpo.agents.chat_log import Message
from hpo.agents.conversation import Chat
from hpo.agents.episode import Episode, LimitReached
from hpo.agents.structured import check_syntax
from hpo.config.schema import Config
from hpo.data.image_cells import is_pil_image
from hpo.data.rendering import PromptRenderer
from hpo.data.tool_use import merged_tools
from hpo.errors import ConfigError, DataError
from hpo.sandbox import Sandbox
from hpo.syntax import ToolCall
from hpo.tools import ToolError, ToolResponse
from hpo.tools.calls import calls_in, shorten
from hpo.tools.functions import FunctionTool
from hpo.tools.loading import load_interactions, load_tools

logger = logging.getLogger(__name__)


@register_agent("tool_agent")
class ToolAgent(Agent):
    """An agent whose episode ends at the first reply that calls no tool, unless a simulated user answers that reply."""

    gives_rewards = False

    def prepare(self, config: Config, tokenizer: Any) -> None:
        self.settings = config.actor_rollout_ref.rollout.multi_turn
        self.tools = load_tools(self.settings, Sandbox(**asdict(config.sandbox)))
        self.users = load_interactions(self.settings)
        if not self.tools and not self.users:
            raise ConfigError("tool_agent needs actor_rollout_ref.rollout.multi_turn.tools or .tool_config_path.")
        self._schemas = [json.loads(json.dumps(tool.tool_schema)) for tool in self.tools.values()]
        if self.tools:
            renderer = PromptRenderer(tokenizer, config.data, tool_format=self.settings.format)
            if renderer.fields.hides_results:
                raise ConfigError("The chat template leaves out messages of the role tool, so no reply would be seen.")
            for remark in check_syntax(renderer):
                logger.info(remark)

    def prompt_tools(self) -> Sequence[dict[str, Any]]:
        return self._schemas

    async def run(self, episode: Episode) -> None:
        assert episode.renderer is not None
        schemas = merged_tools(self._schemas, episode.prompt.tools)
        chat = Chat(episode, tools=schemas)
        async with AsyncExitStack() as opened:
            session = _Session(self, episode, opened)
            with suppress(LimitReached):
                await session.talk(chat)
            await session.finish(episode.renderer.with_tools(chat.messages, schemas))


class _Session:
    """One episode's instances of the tools and of the simulated user, each made when it is first needed."""

    def __init__(self, agent: ToolAgent, episode: Episode, opened: AsyncExitStack) -> None:
        self._agent, self._episode, self._opened = agent, episode, opened
        self._extra_info = episode.prompt.fields.get("extra_info") or {}
        self._instances: dict[str, asyncio.Task[str]] = {}
        self._user_instance: str | None = None
        self._tool_rewards: list[float] = []
        self._turn_scores: list[float] = []
        self._calls = self._mistakes = 0

    async def talk(self, chat: Chat) -> None:
        while True:
            reply = await chat.reply()
            calls = calls_in(chat.parse(reply)) if self._agent.tools else []
            if not calls and not self._agent.users:
                return
            self._episode.check_limits()  # Do not run tools if no turn is left in which to read their output.
            if calls:
                chat.messages += await self._answer(calls)
            elif (answer := await self._ask_user(chat.messages)) is not None:
                chat.add("user", answer)
            else:
                return

    async def finish(self, messages: list[Message]) -> None:
        scores = {}
        for name, instance in self._instances.items():
            calc_reward = self._agent.tools[name].calc_reward
            scores[name] = await self._episode.call(calc_reward, await instance, **self._kwargs(name, "calc_reward"))
        trajectory = self._episode.trajectory
        trajectory.extras |= {"tool_calls": self._calls, "tool_mistakes": self._mistakes}
        trajectory.info |= {
            "num_turns": 2 * len(trajectory.turns),  # As verl counts: the prompt, the replies, and the answers between.
            "tool_rewards": self._tool_rewards,
            "turn_scores": self._turn_scores,
            "rollout_reward_scores": scores,
            "messages": messages,
        }

    async def _answer(self, calls: list[ToolCall | ToolError]) -> list[Message]:
        settings, most = self._agent.settings, self._agent.settings.max_parallel_calls
        calls[most:] = [ToolError(f"not run: the limit is {most} a turn.")] * len(calls[most:])
        replies = await asyncio.gather(*map(self._execute, calls), return_exceptions=True)
        messages = []
        for reply in replies:
            if isinstance(reply, BaseException) and not isinstance(reply, ToolError):
                raise reply
            self._calls, self._mistakes = self._calls + 1, self._mistakes + isinstance(reply, ToolError)
            response = ToolResponse(f"Error: {reply}") if isinstance(reply, ToolError) else reply
            text = shorten(response.text or "", settings.max_tool_response_length, settings.tool_response_truncate_side)
            images = [{"type": "image", "image": image} for image in response.image or ()]
            messages.append({"role": "tool", "content": [*images, {"type": "text", "text": text}] if images else text})
        return messages

    async def _execute(self, call: ToolCall | ToolError) -> ToolResponse:
        if isinstance(call, ToolError):
            raise call
        if (tool := self._agent.tools.get(call.name)) is None:
            raise ToolError(f"there is no such tool. Known: {', '.join(self._agent.tools)}.")
        if isinstance(tool, FunctionTool):
            result = await self._episode.call(tool.function, **tool.checked(call.arguments))
            if isinstance(result, ToolResponse):
                return result
            return ToolResponse(image=[result]) if is_pil_image(result) else ToolResponse(tool.as_text(result))
        if call.name not in self._instances:
            self._instances[call.name] = asyncio.create_task(self._create(call.name))
        instance, kwargs = await self._instances[call.name], self._kwargs(call.name, "execute")
        response, reward, _ = await self._episode.call(tool.execute, instance, call.arguments, **kwargs)
        if reward is not None:
            self._tool_rewards.append(float(reward))
        if isinstance(response, str):
            return ToolResponse(response)
        return ToolResponse(response.text, getattr(response, "image", None), getattr(response, "video", None))

    async def _create(self, name: str) -> str:
        tool, kwargs = self._agent.tools[name], self._kwargs(name, "create")
        # Depending on the version of verl that a tool was written for, it takes these unpacked or as `create_kwargs`.
        takes_any = any(each.kind is each.VAR_KEYWORD for each in inspect.signature(tool.create).parameters.values())
        made = await self._episode.call(tool.create, **kwargs, **{"create_kwargs": kwargs} if takes_any else {})
        instance = made if isinstance(made, str) else made[0]
        self._opened.push_async_callback(self._episode.call, tool.release, instance, **self._kwargs(name, "release"))
        return instance

    def _kwargs(self, tool: str, method: str) -> dict[str, Any]:
        return ((self._extra_info.get("tools_kwargs") or {}).get(tool) or {}).get(f"{method}_kwargs") or {}

    async def _ask_user(self, messages: list[Message]) -> str | None:
        users, kwargs = self._agent.users, self._extra_info.get("interaction_kwargs") or {}
        user = users.get(kwargs.get("name") or (next(iter(users)) if len(users) == 1 else ""))
        if user is None:
            raise DataError(
                f"{self._episode.prompt.place}: extra_info.interaction_kwargs.name must be one of {', '.join(users)}."
            )
        if self._user_instance is None:
            self._user_instance = instance = f"{self._episode.group}/{self._episode.number}"
            await self._episode.call(user.start_interaction, instance, **kwargs)
            self._opened.push_async_callback(self._episode.call, user.finalize_interaction, instance)
        done, answer, score, _ = await self._episode.call(
            user.generate_response, self._user_instance, messages, **kwargs
        )
        if score is not None:
            self._turn_scores.append(float(score))
        return None if done else answer
