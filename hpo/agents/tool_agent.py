"""The agent that lets the model call tools, and talk to a simulated user."""

from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import asdict
from typing import Any

from hpo.agents.agent import Agent, register_agent
from hpo.agents.chat_log import Message
from hpo.agents.conversation import Chat
from hpo.agents.episode import Episode, LimitReached
from hpo.agents.tool_session import ToolSession, checked_schemas
from hpo.config.schema import Config
from hpo.data.tool_use import merged_tools
from hpo.errors import ConfigError, DataError
from hpo.sandbox import Sandbox
from hpo.tools.calls import calls_in
from hpo.tools.loading import load_interactions, load_tools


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
        self._schemas = checked_schemas(self.tools, config, tokenizer)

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
    """One episode's conversation with the tools and the simulated user."""

    def __init__(self, agent: ToolAgent, episode: Episode, opened: AsyncExitStack) -> None:
        self._agent, self._episode, self._opened = agent, episode, opened
        self._extra_info = episode.prompt.fields.get("extra_info") or {}
        self._tools = ToolSession(agent.tools, agent.settings, episode, opened)
        self._user_instance: str | None = None
        self._turn_scores: list[float] = []

    async def talk(self, chat: Chat) -> None:
        while True:
            reply = await chat.reply()
            calls = calls_in(chat.parse(reply)) if self._agent.tools else []
            if not calls and not self._agent.users:
                return
            self._episode.check_limits()  # Do not run tools if no turn is left in which to read their output.
            if calls:
                chat.messages += await self._tools.answer(calls)
            elif (answer := await self._ask_user(chat.messages)) is not None:
                chat.add("user", answer)
            else:
                return

    async def finish(self, messages: list[Message]) -> None:
        await self._tools.finish()
        trajectory = self._episode.trajectory
        trajectory.info |= {
            "num_turns": 2 * len(trajectory.turns),  # As verl counts: the prompt, the replies, and the answers between.
            "turn_scores": self._turn_scores,
            "messages": messages,
        }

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
