"""The keys of agents, tools and the sandbox."""

import shlex
from dataclasses import dataclass
from os.path import expanduser
from typing import Any

from hpo.config.keys import Section, hint, key, section

PYTHON_TOOL = "hpo.tools.python"
_AS_SAMPLED = "sampled ids are never tokenised again"


@dataclass
class EndpointConfig(Section):
    host: str = key("127.0.0.1", "The address that the endpoint for outside agents listens on")
    port: int = key(0, "Its port. 0 takes a free one", at_least=0, at_most=65535)
    max_body_mb: float = key(32.0, "The largest request, in MiB", at_least=0.001)
    split_reasoning: bool = key(True, "Return reasoning apart from the answer. False leaves its tags in the text")


@dataclass
class AgentConfig(Section):
    name: str | None = key(None, "A registered agent or environment, or a class in path. Null is one turn, or tools")
    path: str | None = key(None, "A .py file or a module that defines it")
    kwargs: dict[str, Any] = key({}, "Arguments of its constructor")
    max_turn_tokens: int | None = key(None, "Tokens a turn. data.max_response_length caps the episode", at_least=1)
    max_seconds: float | None = key(None, "Start no turn once an episode has spent this outside the engine", above=0)
    timeout: float = key(300.0, "An episode fails if it spends this between two turns", above=0)
    escape_control_tokens: bool = key(True, "Keep a control token's spelling in an observation as text")
    agent_loop_config_path: str | None = key(None, "verl's YAML list of agent loops, each with name and _target_")
    num_workers: int = hint(8, "all episodes run in the controller")
    max_concurrency: int | None = key(
        None, "An agent's episodes under way at once. Null is 1,024 or more, and for a command 8 a core", at_least=1
    )
    command: str | None = key(None, "A program to run for each episode, which talks to the model through the endpoint")
    endpoint: EndpointConfig = section(EndpointConfig)


@dataclass
class MultiTurnConfig(Section):
    enable: bool | None = key(None, "Make tool_agent the default agent. Null is true if it has tools or a user")
    max_assistant_turns: int | None = key(None, "Turns of the model in an episode, under any agent", at_least=1)
    max_user_turns: int | None = key(None, "Answers to it, likewise", at_least=0)
    tools: list[str] = key([], "Files or modules whose public functions are tools, or file.py:function")
    tool_config_path: str | None = key(None, "verl's YAML file of tool classes")
    interaction_config_path: str | None = key(None, "verl's YAML file of simulated users")
    format: str = key("auto", "The syntax of tool calls and reasoning. Auto is that of the chat template")
    max_parallel_calls: int = key(1, "Calls that are run a turn. Further ones get an error", at_least=1)
    max_tool_response_length: int = key(256, "Characters of a tool's reply", at_least=1)
    tool_response_truncate_side: str = key(
        "middle", "The part of a longer one that stays. Middle keeps both ends", choices=("left", "right", "middle")
    )
    use_inference_chat_template: bool = hint(False, "each token is trained in the context that it was sampled in")
    tokenization_sanity_check_mode: str = hint("strict", _AS_SAMPLED)
    function_tool_path: str | None = key(None, "A .py file whose functions under @function_tool are tools")

    @property
    def names_tools(self) -> bool:
        return bool(self.tools or self.tool_config_path or self.function_tool_path)

    @property
    def uses_tools(self) -> bool:
        is_given = self.names_tools or bool(self.interaction_config_path)
        return is_given if self.enable is None else self.enable


@dataclass
class SandboxConfig(Section):
    url: str | None = key(None, "A Sandbox Fusion server's /run_code, where the model's programs run")
    local: bool = key(False, "Run them on this machine instead, with limits. That is no security boundary")
    timeout: float = key(10.0, "Seconds for one program", above=0)
    memory_limit_mb: int = key(1024, "Its memory", at_least=1)
    output_limit_mb: float = key(8.0, "Its output and, on this machine, each file that it writes", above=0)
    max_concurrent: int | None = key(None, "Programs at once. Null is 64 on a server, or one a core", at_least=1)


def command_words(command: str) -> list[str]:
    """Split `agent.command` as a shell would. Raises ValueError for a quote that is not closed."""
    return [expanduser(word) for word in shlex.split(command)]  # noqa: PTH111 (a path would lose its ./)
