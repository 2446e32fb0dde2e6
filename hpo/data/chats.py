"""Reading SFT's rows, in any of their layouts, as chats with the replies to train marked."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hpo.config.sft_schema import SFTDataConfig
from hpo.data.cells import stored_list, stored_object, stored_prompt, stored_value
from hpo.data.image_cells import Spool
from hpo.data.message_parts import Message
from hpo.data.readers import Record
from hpo.data.rows import standardise
from hpo.data.tool_use import TOOLS_COLUMN
from hpo.errors import DataError

REPLIES = "hpo_replies"  # The field of a chat's record that holds its `Replies`.
# The columns that `hpo generate` adds. Each is a list with an entry for each sample.
RESPONSES, SCORES, FINISHED, CHATS = "responses", "scores", "finished", "chats"
_CHAT = "hpo_chat"
_STARTS_AS_CHAT = re.compile(r"""\s*\[\s*\{\s*["'](?:role|content)["']""")
_RESPONSE_COLUMNS = (RESPONSES, "response", "completion", "answer")
_SWITCHES = {"true": True, "false": False, "1": True, "0": False}


@dataclass(frozen=True)
class Replies:
    places: tuple[int, ...]  # Of the messages that are trained.
    are_verbatim: bool = False  # Whether their content is the very text to write, and no message for the template.
    enable_thinking: bool | None = None
    left_out_because: str | None = None
    is_sampled: bool = False  # Whether it is one of the responses of `hpo generate`.
    holds_images: bool = False  # Whether its messages have their own images, and take none from the row's column.


def chat_columns(config: SFTDataConfig) -> list[Any]:
    """Return the columns that SFT reads. A table must have one of those in the first entry."""
    others = (config.image_key, config.tools_key, config.enable_thinking_key)
    return [(config.messages_key, *_prompt_columns(config)), *_response_columns(config), *others]


def chats_of(record: Record, config: SFTDataConfig, folder: Path = Path(), spool: Spool | None = None) -> list[Record]:
    """Return a record for each of the row's responses, with the whole chat under `config.prompt_key`."""
    row = record.fields
    try:
        thinking = _switch(row.get(config.enable_thinking_key), config.enable_thinking_key)
        found = list(_chats(row, config))
    except DataError as error:
        raise DataError(f"{record.place}: {error}") from None
    shared: dict[str, Any] = {name: row[name] for name in ("videos", "audios") if name in row}
    shared |= {TOOLS_COLUMN: row[config.tools_key]} if config.tools_key in row else {}
    # The prompt's column may be one that has another meaning in RL's rows, such as extra_info.
    as_prompt, chats = replace(config, apply_chat_template=True, prompt_key=_CHAT), []
    for number, (messages, replies) in enumerate(found, 1):
        place = f"{record.place}, response {number}" if len(found) > 1 else record.place
        replies = replace(replies, enable_thinking=config.enable_thinking_default if thinking is None else thinking)
        # What the model wrote is set aside, since an <image> in it is only text.
        written = {at: messages[at] for at in replies.places if replies.are_verbatim}
        fields = shared | {
            _CHAT: [each | {"content": ""} if at in written else each for at, each in enumerate(messages)]
        }
        fields[config.image_key] = None if replies.holds_images else row.get(config.image_key)
        checked = standardise(Record(place, fields), as_prompt, folder, spool).fields[_CHAT]
        chat = [written.get(at, each) for at, each in enumerate(checked)]
        chats.append(Record(place, shared | {config.prompt_key: chat, REPLIES: replies}))
    return chats


def _response_columns(config: SFTDataConfig) -> tuple[str, ...]:
    return (config.response_key,) if config.response_key else _RESPONSE_COLUMNS


def _prompt_columns(config: SFTDataConfig) -> tuple[str, ...]:
    return (config.prompt_key, "question") if config.prompt_key == SFTDataConfig.prompt_key else (config.prompt_key,)


def _chats(row: Mapping[str, Any], config: SFTDataConfig) -> Iterator[tuple[list[Message], Replies]]:
    use_messages = config.use_messages
    if use_messages is None:
        has_samples = RESPONSES in row and config.messages_key == SFTDataConfig.messages_key
        use_messages = not (config.names_columns or has_samples) and row.get(config.messages_key) is not None
    if use_messages:
        messages = _cell(row, (config.messages_key,), [], "messages_key")[1]
        messages = stored_prompt(messages) if isinstance(messages, str) else messages
        yield _with_replies(messages, 0, config, config.messages_key)
        return
    # `hpo generate` may have read its prompts from the column of messages.
    prompts = (*_prompt_columns(config), *[config.messages_key] * (RESPONSES in row))
    prompt = _cell(row, prompts, config.prompt_dict_keys, "prompt_key")[1]
    prompt = stored_prompt(prompt) if isinstance(prompt, str) else prompt
    if not isinstance(prompt, list):
        prompt = [{"role": "user", "content": _text(prompt, "the prompt")}]
    elif not config.apply_chat_template:
        raise DataError("the prompt is a list of messages, which needs data.apply_chat_template=true.")
    column, response = _cell(row, _response_columns(config), config.response_dict_keys, "response_key")
    if column != RESPONSES and isinstance(response, str) and _STARTS_AS_CHAT.match(response):
        response = stored_prompt(response)
    if column == RESPONSES:
        yield from _samples(row, prompt, stored_list(response), config)
    elif isinstance(response, list) and not all(isinstance(each, str) for each in response):
        yield _with_replies([*prompt, *response], len(prompt), config, column)
    elif response == []:
        raise DataError(f"it has nothing to train, since {column} is an empty list.")
    else:
        yield from (_answered(prompt, each) for each in (response if isinstance(response, list) else [response]))


def _samples(
    row: Mapping[str, Any], prompt: list[Message], responses: Any, config: SFTDataConfig
) -> Iterator[tuple[list[Message], Replies]]:
    """Yield the samples that `hpo generate` wrote."""
    if not isinstance(responses, list) or not responses:
        raise DataError(f"{RESPONSES} must be a list of at least one text, not {responses!r:.60}.")
    if config.min_score is not None and SCORES not in row:
        raise DataError(f"data.min_score needs {SCORES} beside {RESPONSES}, as `hpo generate` writes them.")
    scores, finished, chats = (_for_each(row, name, len(responses)) for name in (SCORES, FINISHED, CHATS))
    for response, score, is_finished, chat in zip(responses, scores, finished, chats, strict=True):
        if not isinstance(score, int | float | None):
            raise DataError(f"{SCORES} must hold numbers, not {score!r:.60}.")
        because = None
        if is_finished is False:
            because = "they did not finish"
        elif config.min_score is not None and not (score is not None and score >= config.min_score):
            because = f"they score under data.min_score={config.min_score:g}"
        elif chat == []:
            because = "their agent's turns do not make up one chat"
        is_chat = bool(chat and not because)
        messages, replies = _with_replies(chat, 0, config, CHATS) if is_chat else _answered(prompt, response)
        yield (
            messages,
            replace(replies, are_verbatim=True, left_out_because=because, is_sampled=True, holds_images=is_chat),
        )


def _for_each(row: Mapping[str, Any], column: str, samples: int) -> list[Any]:
    values = row.get(column, [None] * samples)
    if isinstance(values, str):
        values = stored_value(values, column)
    if not isinstance(values, list) or len(values) != samples:
        raise DataError(
            f"{column} must be a list with an entry for each of the {samples} {RESPONSES}, not {values!r:.60}."
        )
    return values


def _answered(prompt: list[Message], response: Any) -> tuple[list[Message], Replies]:
    return [*prompt, {"role": "assistant", "content": _text(response, "the response")}], Replies((len(prompt),), True)


def _with_replies(messages: Any, start: int, config: SFTDataConfig, column: str) -> tuple[list[Message], Replies]:
    """Mark the assistant's messages from `start` on. One that opens the chat has no context, so it is never trained."""
    if not config.apply_chat_template:
        raise DataError(f"{column} is a chat, which needs data.apply_chat_template=true.")
    if not isinstance(messages, list) or not all(isinstance(each, dict) and "role" in each for each in messages):
        raise DataError(f"{column} must be a list of messages, each with a role and content, not {messages!r:.60}.")
    places = tuple(
        at
        for at, message in enumerate(messages)
        if at >= max(start, 1)
        and message["role"] == "assistant"
        and _switch(message.get("weight"), "weight") is not False
    )
    if not places:
        roles = ", ".join(dict.fromkeys(str(message["role"]) for message in messages[start:])) or "none"
        raise DataError(
            f"it has nothing to train. That needs an assistant's message after the first, with a weight other than 0. "
            f"The roles in {column} are: {roles:.200}."
        )
    return messages, Replies(places)


def _cell(row: Mapping[str, Any], names: tuple[str, ...], path: list[str], setting: str) -> tuple[str, Any]:
    """Return the first of these columns that the row has, and the value that `path` leads to in it."""
    column = next((name for name in names if row.get(name) is not None), None)
    if column is None:
        present = ", ".join(name for name, value in row.items() if value is not None) or "nothing"
        raise DataError(
            f"it has no value in {' or '.join(map(repr, names))} (data.{setting}). A row needs a chat "
            f"(data.messages_key), or a prompt and a response. This one has: {present:.200}."
        )
    value = row[column]
    for key in path:
        value = stored_object(value, column) if isinstance(value, str) else value
        if not isinstance(value, dict) or value.get(key) is None:
            raise DataError(f"{column} has no {key!r} (data.{setting.replace('_key', '_dict_keys')}).")
        value = value[key]
    return column, value


def _text(value: Any, what: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float) or value != value:  # The last is NaN.
        raise DataError(f"{what} must be text, not {value!r:.60}.")
    return str(value)


def _switch(value: Any, name: str) -> bool | None:
    if value is None:
        return None
    if (spelt := str(value).strip().lower().removesuffix(".0")) not in _SWITCHES:
        raise DataError(f"{name} must be true or false (or 1 or 0), not {value!r:.60}.")
    return _SWITCHES[spelt]
