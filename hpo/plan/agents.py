"""What the plan says of the agent, its tool syntax and the sandbox."""

import shutil
from collections.abc import Iterator
from typing import Any

from hpo.config.agent_schema import PYTHON_TOOL, command_words
from hpo.config.redaction import redact_text
from hpo.config.schema import Config
from hpo.errors import printable
from hpo.families.model_config import local_file, local_json
from hpo.syntax import syntax_name
from hpo.syntax.choosing import AUTO

_LOOPBACK = ("127.0.0.1", "::1", "localhost")


def describe_agent(config: Config) -> Iterator[str]:
    rollout, sandbox = config.actor_rollout_ref.rollout, config.sandbox
    agent = rollout.agent
    if agent.path or rollout.agent_name != "single_turn_agent":
        name = f"{agent.name or 'the agent'} of {agent.path}" if agent.path else rollout.agent_name
        name = f"the command {printable(redact_text(agent.command))}" if agent.command else name
        yield f"Episodes by {name}. Its own rewards, if any, replace the function's."
        if config.data.apply_chat_template:
            yield _syntax(config)
        if config.context_length > config.longest_row:
            yield (
                f"A turn with its context holds up to {config.longest_row:,} tokens, the prompt's and the response's "
                "caps together. Only untrained samples may use the rest of max_model_len."
            )
    if agent.endpoint.host not in _LOOPBACK:
        yield f"The agents' endpoint listens on {agent.endpoint.host or 'all addresses'}, in plain HTTP."
    if sandbox.url:
        yield f"The model's programs run on {printable(redact_text(sandbox.url))}."
    elif sandbox.local:
        yield "The model's programs run on this machine with your permissions. Their limits are no security boundary."


def agent_obstacles(config: Config) -> Iterator[str]:
    rollout = config.actor_rollout_ref.rollout
    if rollout.agent.command and not shutil.which(program := command_words(rollout.agent.command)[0]):
        yield f"actor_rollout_ref.rollout.agent.command: there is no program {printable(redact_text(program))} to run."
    if PYTHON_TOOL in rollout.multi_turn.tools and not (config.sandbox.url or config.sandbox.local):
        yield f"The tool {PYTHON_TOOL} runs the model's code, so it needs sandbox.url or sandbox.local=true."


def _syntax(config: Config) -> str:
    if (chosen := config.actor_rollout_ref.rollout.multi_turn.format) != AUTO:
        return f"Tool calls and reasoning are read in the {chosen} syntax, as multi_turn.format says."
    if not (template := _local_template(config)):
        return "Tool calls and reasoning are read in the syntax of the chat template, which is not here yet."
    unless = ", unless a plug-in registers its own" * bool(config.plugins and config.trainer.dry_run)
    return (
        f"Tool calls and reasoning are read in the {syntax_name(template)} syntax, going by the chat template{unless}."
    )


def _local_template(config: Config) -> Any:
    model = config.actor_rollout_ref.model
    if given := config.data.apply_chat_template_kwargs.get("chat_template"):
        return given
    if file := local_file(model, "chat_template.jinja"):
        return file.read_text(encoding="utf-8", errors="replace")
    stored = (local_json(model, name) or {} for name in ("tokenizer_config.json", "chat_template.json"))
    template = next(filter(None, (each.get("chat_template") for each in stored)), None)
    return {each["name"]: each["template"] for each in template} if isinstance(template, list) else template
