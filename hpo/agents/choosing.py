"""Finding and building the agents that the configuration and the rows name."""

import inspect
import logging
import re
from collections.abc import Mapping
from typing import Any

from omegaconf import OmegaConf

from hpo.agents.agent import Agent
from hpo.agents.environment import Environment, EnvironmentAgent
from hpo.agents.tool_agent import ToolAgent
from hpo.agents.verl.agent_loop import AgentLoopBase
from hpo.agents.verl.loop_agent import LoopAgent
from hpo.config.schema import Config
from hpo.errors import ConfigError, as_config_error
from hpo.plugins import import_object, import_source
from hpo.registry import AGENTS
from hpo.tools.loading import read_yaml

logger = logging.getLogger(__name__)

_KEY = "actor_rollout_ref.rollout.agent"
_KINDS = "hpo.agents.Agent or hpo.agents.Environment, or of verl's AgentLoopBase as hpo has it"


class Agents:
    """A run's agents. A row's `agent_name` column chooses its agent, and rows without one get the configured agent."""

    def __init__(self, config: Config, tokenizer: Any) -> None:
        self._config, self._tokenizer = config, tokenizer
        self._built: dict[type | str, Agent] = {}
        rollout = config.actor_rollout_ref.rollout
        path, name, kwargs = rollout.agent.path, rollout.agent_name, rollout.agent.kwargs
        self._loops = _listed_loops(rollout.agent.agent_loop_config_path)
        # The tools under `multi_turn` are for the configured agent, and not for one that only some rows choose.
        self._offers_tools = rollout.multi_turn.names_tools and rollout.multi_turn.enable is not False
        self.configured = self._build(_in_file(path, rollout.agent.name), kwargs) if path else self._named(name, kwargs)
        is_plugin = bool(path) or name not in AGENTS.built_in
        can_call = isinstance(self.configured, ToolAgent | LoopAgent) or self.configured.prompt_tools()
        if rollout.multi_turn.names_tools and is_plugin and not can_call:
            logger.info("The tools under multi_turn are unused, unless a row's agent_name chooses tool_agent.")
        self._offers_tools = False

    def for_row(self, fields: Mapping[str, Any]) -> Agent:
        name = fields.get("agent_name")
        return self.configured if name is None else self._named(str(name), {})

    def _named(self, name: str, kwargs: Mapping[str, Any]) -> Agent:
        if name in self._loops:  # Two names may be for one class, with different arguments.
            part, listed = self._loops[name]
            return self._build(part, {**listed, **kwargs}, name)
        # This runs for each row, and `names` reads the entry points of every installed package.
        if self._loops and name not in AGENTS.parts and name not in AGENTS.names():
            raise ConfigError(
                f"{AGENTS.describe_unknown(name)} {_KEY}.agent_loop_config_path has {', '.join(self._loops)}."
            )
        return self._build(AGENTS.get(name), kwargs)

    def _build(self, part: Any, kwargs: Mapping[str, Any], name: str | None = None) -> Agent:
        if not _is_part(part):
            raise ConfigError(f"{_KEY}: {part!r} must be a subclass of {_KINDS}.")
        if (key := name or part) not in self._built:
            if missing := ", ".join(sorted(part.__abstractmethods__)):
                raise ConfigError(f"{part.__name__} does not define {missing}.")
            if not issubclass(part, Environment) and not inspect.iscoroutinefunction(part.run):
                raise ConfigError(f"{part.__name__}.run must be async. For plain code, write an Environment.")
            with as_config_error(f"Building {part.__name__} with {_KEY}.kwargs"):
                self._built[key] = agent = _as_agent(part, kwargs, self._offers_tools)
                agent.prepare(self._config, self._tokenizer)
        return self._built[key]

    def close(self) -> None:
        for agent in self._built.values():
            agent.close()


def _is_part(candidate: Any) -> bool:
    return isinstance(candidate, type) and issubclass(candidate, Agent | Environment | AgentLoopBase)


def _as_agent(part: Any, kwargs: Mapping[str, Any], offers_tools: bool) -> Agent:
    if issubclass(part, AgentLoopBase):
        return LoopAgent(part, kwargs)
    inspect.signature(part).bind(**kwargs)
    if issubclass(part, Environment):
        return EnvironmentAgent(part, kwargs, offers_tools and not part.raw_text)
    return part(**kwargs)


def _listed_loops(path: str | None) -> dict[str, tuple[Any, dict[str, Any]]]:
    """Return the classes in verl's YAML file of agent loops by name, each with its arguments."""
    if path is None:
        return {}
    if not isinstance(entries := read_yaml(path, resolve=True), list) or not entries:
        raise ConfigError(f"{path} must hold a list of agent loops, each with a name and a _target_.")
    loops: dict[str, tuple[Any, dict[str, Any]]] = {}
    for number, entry in enumerate(entries, 1):
        target = isinstance(entry, dict) and re.fullmatch(r"(.+)[.:](\w+)", str(entry.pop("_target_", "")))
        if not target or entry.get("name") is None:
            raise ConfigError(f"{path}: entry {number} needs a name, and a _target_ such as my_module.MyLoop.")
        if (name := str(entry["name"])) in loops:
            raise ConfigError(f"{path}: two entries are called {name}.")
        loops[name] = import_object(*target.groups()), {str(key): each for key, each in OmegaConf.create(entry).items()}
    return loops


def _in_file(path: str, name: str | None) -> Any:
    module = import_source(path)
    if name is not None:
        return AGENTS.parts[name] if name in AGENTS.parts else import_object(path, name)
    own = {each for each in vars(module).values() if _is_part(each) and each.__module__ == module.__name__}
    leaves = sorted((each for each in own if not own & set(each.__subclasses__())), key=lambda each: each.__name__)
    if not leaves:
        raise ConfigError(f"{path} defines no subclass of {_KINDS}.")
    if len(leaves) > 1:
        raise ConfigError(
            f"{path} defines {' and '.join(each.__name__ for each in leaves)}. Choose one by {_KEY}.name."
        )
    return leaves[0]
