"""Answering the tool calls of one episode."""

import asyncio
import json
import logging
from collections.abc import Mapping
from contextlib import AsyncExitStack
from typing import Any

from hpo.agents.chat_log import Message
from hpo.agents.episode import Episode
from hpo.agents.structured import check_syntax
from hpo.config.agent_schema import MultiTurnConfig
from hpo.config.schema import Config
from hpo.data.image_cells import is_pil_image
from hpo.data.rendering import PromptRenderer
from hpo.errors import ConfigError
from hpo.plugins.parameters import takes
from hpo.syntax import ToolCall
from hpo.tools import ToolError, ToolResponse
from hpo.tools.calls import shorten
from hpo.tools.functions import FunctionTool

logger = logging.getLogger(__name__)


def checked_schemas(tools: Mapping[str, Any], config: Config, tokenizer: Any) -> list[dict[str, Any]]:
    """Return the tools' schemas. Raise if the chat template could not show their replies."""
    if tools:
        renderer = PromptRenderer(
            tokenizer, config.data, tool_format=config.actor_rollout_ref.rollout.multi_turn.format
        )
        if renderer.fields.hides_results:
            raise ConfigError("The chat template leaves out messages of the role tool, so no reply would be seen.")
        for remark in check_syntax(renderer):
            logger.info(remark)
    return [json.loads(json.dumps(tool.tool_schema)) for tool in tools.values()]


class ToolSession:
    """One episode's instances of the tools. Each is made when it is first called, and released with `opened`."""

    def __init__(
        self, tools: Mapping[str, Any], settings: MultiTurnConfig, episode: Episode, opened: AsyncExitStack
    ) -> None:
        self._tools, self._settings, self._episode, self._opened = tools, settings, episode, opened
        self._extra_info = episode.prompt.fields.get("extra_info") or {}
        self._instances: dict[str, asyncio.Task[str]] = {}
        self._rewards: list[float] = []
        self._calls = self._mistakes = 0

    async def finish(self) -> None:
        """Record the counts of calls for the metrics, and the tools' rewards for the reward function."""
        scores = {}
        for name, instance in self._instances.items():
            calc_reward = self._tools[name].calc_reward
            scores[name] = await self._episode.call(calc_reward, await instance, **self._kwargs(name, "calc_reward"))
        trajectory = self._episode.trajectory
        trajectory.extras |= {"tool_calls": self._calls, "tool_mistakes": self._mistakes}
        trajectory.info |= {"tool_rewards": self._rewards, "rollout_reward_scores": scores}

    async def answer(self, calls: list[ToolCall | ToolError]) -> list[Message]:
        settings, most = self._settings, self._settings.max_parallel_calls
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
        if (tool := self._tools.get(call.name)) is None:
            raise ToolError(f"there is no such tool. Known: {', '.join(self._tools)}.")
        if isinstance(tool, FunctionTool):
            result = await self._episode.call(tool.function, **tool.checked(call.arguments))
            reply, reward = tool.reply_and_reward(result)
            self._rewards += [] if reward is None else [float(reward)]
            if isinstance(reply, ToolResponse):
                return reply
            return ToolResponse(image=[reply]) if is_pil_image(reply) else ToolResponse(tool.as_text(reply))
        if call.name not in self._instances:
            self._instances[call.name] = asyncio.create_task(self._create(call.name))
        instance, kwargs = await self._instances[call.name], self._kwargs(call.name, "execute")
        response, reward, _ = await self._episode.call(tool.execute, instance, call.arguments, **kwargs)
        self._rewards += [] if reward is None else [float(reward)]
        if isinstance(response, str):
            return ToolResponse(response)
        return ToolResponse(response.text, getattr(response, "image", None), getattr(response, "video", None))

    async def _create(self, name: str) -> str:
        tool, kwargs = self._tools[name], self._kwargs(name, "create")
        # Depending on the version of verl that a tool was written for, it takes these unpacked or as `create_kwargs`.
        as_one = {"create_kwargs": kwargs} if takes(tool.create, "create_kwargs") else {}
        made = await self._episode.call(tool.create, **kwargs, **as_one)
        instance = made if isinstance(made, str) else made[0]
        self._opened.push_async_callback(self._episode.call, tool.release, instance, **self._kwargs(name, "release"))
        return instance

    def _kwargs(self, tool: str, method: str) -> dict[str, Any]:
        return ((self._extra_info.get("tools_kwargs") or {}).get(tool) or {}).get(f"{method}_kwargs") or {}
