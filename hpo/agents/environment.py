"""An environment answers the model turn by turn, and knows nothing of tokens."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Union

from hpo.agents.agent import Agent
from hpo.agents.chat_log import Message
from hpo.agents.conversation import Chat, Transcript
from hpo.agents.episode import Episode
from hpo.data.dataset import Prompt
from hpo.data.image_cells import is_pil_image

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
    def __init__(self, environment: type[Environment], kwargs: Mapping[str, Any]) -> None:
        self._environment, self._kwargs = environment, kwargs
        self.gives_rewards = environment.gives_rewards

    async def run(self, episode: Episode) -> None:
        environment = await episode.call(self._environment, **self._kwargs)
        try:
            await self._play(environment, episode)
        finally:
            await episode.call(environment.close)

    async def _play(self, environment: Environment, episode: Episode) -> None:
        opening = await episode.call(environment.reset, episode.prompt, episode.seed)
        talk: Chat | Transcript
        if environment.raw_text:
            talk = Transcript(episode, None if opening is None else _text(opening))
        else:
            talk = Chat(episode, None if opening is None else _messages(opening))
        while True:
            step = await episode.call(environment.step, await talk.reply())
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
