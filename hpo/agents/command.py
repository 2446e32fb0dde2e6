"""The agent that runs a program once for each episode. The program talks to the model through the endpoint."""

import asyncio
import base64
import json
import math
import os
import re
from collections.abc import Mapping
from contextlib import AsyncExitStack
from tempfile import TemporaryFile
from typing import IO, Any
from urllib.parse import urlsplit

from hpo.agents.agent import Agent, register_agent
from hpo.agents.episode import Episode, EpisodeFailed
from hpo.background import in_daemon_thread
from hpo.config.agent_schema import command_words
from hpo.config.schema import Config
from hpo.data.message_parts import is_image_part
from hpo.errors import ConfigError
from hpo.images.picture import Picture
from hpo.subprocesses import describe_status, end_of, running

_KEY = "actor_rollout_ref.rollout.agent.command"
_ERROR_BYTES, _OUTPUT_BYTES = 2_000, 1 << 20
_LEAST_PROCESSES, _PROCESSES_A_CORE = 16, 8  # They mostly wait, and a Python one takes about 100 MB.


@register_agent("command_agent")
class CommandAgent(Agent):
    def prepare(self, config: Config, tokenizer: Any) -> None:
        settings = config.actor_rollout_ref.rollout.agent
        if not settings.command:
            raise ConfigError(f"command_agent needs {_KEY}.")
        if not config.data.apply_chat_template:
            raise ConfigError(f"{_KEY} needs data.apply_chat_template=true, since the program sends messages.")
        self._command = command_words(settings.command)
        most = settings.max_concurrency or max(_LEAST_PROCESSES, _PROCESSES_A_CORE * (os.cpu_count() or 1))
        self._places = asyncio.Semaphore(most)

    async def run(self, episode: Episode) -> None:
        async with AsyncExitStack() as held:
            with episode.waiting():
                await held.enter_async_context(self._places)
            # Files, since a pipe would stay open in any process that the program leaves behind.
            row, output, errors = (held.enter_context(TemporaryFile()) for _ in range(3))  # noqa: SIM115
            await episode.call(self._write_row, episode, row)
            episode.last_words = lambda: f"Its standard error ends with:\n{end_of(errors, _ERROR_BYTES)}".rstrip()
            options = {"stdin": row, "stdout": output, "stderr": errors, "env": _environment(episode)}
            try:
                process = held.enter_context(running(self._command, **options))
            except OSError as error:
                raise ConfigError(f"{_KEY} cannot be started: {error}") from None
            status = await in_daemon_thread(process.wait)
            # A refusal explains an error, but not a signal, which a shell reports as a status above 128.
            if status and not (episode.was_refused and 0 < status <= 128):
                raise EpisodeFailed(f"The agent's command {describe_status(status)}. {episode.last_words()}")
            if not episode.trajectory.turns and not episode.was_refused:
                raise EpisodeFailed(f"The agent's command ended without asking the model. {episode.last_words()}")
            _take_reward(episode, end_of(output, _OUTPUT_BYTES))

    def _write_row(self, episode: Episode, file: IO[bytes]) -> None:
        prompt = episode.prompt
        messages = [
            each | {"content": [*map(_as_openai_part, each["content"])]}
            if isinstance(each.get("content"), list)
            else each
            for each in prompt.messages
        ]
        row = {"messages": messages, "label": prompt.label, "fields": prompt.fields, "seed": episode.seed}
        # Other languages cannot read NaN, with which pandas fills a missing number.
        plain = json.loads(json.dumps(row, default=_as_json), parse_constant=lambda _: None)
        file.write(f"{json.dumps(plain)}\n".encode())
        file.seek(0)


def _as_openai_part(part: Mapping[str, Any]) -> Mapping[str, Any]:
    return {"type": "image_url", "image_url": {"url": part["image"]}} if is_image_part(part) else part


def _as_json(value: Any) -> Any:
    if isinstance(value, Picture):
        return value.data_url()
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _environment(episode: Episode) -> dict[str, str]:
    url, key = episode.base_url, episode.api_key
    direct = ",".join(filter(None, [os.getenv("no_proxy") or os.getenv("NO_PROXY"), urlsplit(url).hostname]))
    inherited = {name: value for name, value in os.environ.items() if name != "ANTHROPIC_AUTH_TOKEN"}
    return inherited | {
        "OPENAI_BASE_URL": url,
        "OPENAI_API_BASE": url,
        "OPENAI_API_KEY": key,
        "ANTHROPIC_BASE_URL": url.removesuffix("/v1"),
        "ANTHROPIC_API_KEY": key,
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        "NO_PROXY": direct,
        "no_proxy": direct,
    }


def _take_reward(episode: Episode, output: str) -> None:
    """If the last line is a JSON object with `reward`, give the episode that reward and log the other numbers."""
    line = output.rstrip().rpartition("\n")[2].strip().removeprefix("\ufeff")
    try:
        result = json.loads(line)
    except (RecursionError, ValueError):
        last_object = ("\n" + output).rpartition("\n{")[2].rstrip()
        if line.endswith("}") and line[0] in "{}" and re.search(r"""['"]reward['"]\s*:""", last_object):
            raise EpisodeFailed(f"The agent's reward is not JSON on one line: {{{last_object:.200}") from None
        return
    if not isinstance(result, dict) or "reward" not in result or not episode.trajectory.turns:
        return
    if not isinstance(reward := result.pop("reward"), int | float) or not -math.inf < reward < math.inf:
        raise EpisodeFailed(f"The agent's reward must be a finite number, not {reward!r:.200}.")
    episode.reward(reward)
    episode.trajectory.extras |= {name: value for name, value in result.items() if isinstance(value, int | float)}
