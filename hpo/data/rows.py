"""Checking a row, and bringing it into verl's layout."""

import unicodedata
from typing import Any

from hpo.config.schema import DataConfig
from hpo.data.readers import Record
from hpo.errors import DataError, did_you_mean

UNKNOWN_SOURCE = "unknown"
STANDARD_ROLES = ("system", "user", "assistant", "tool")


def standardise(record: Record, config: DataConfig) -> Record:
    """The row with a `data_source`, an `extra_info` and a `reward_model`, whose `ground_truth` may be missing."""
    fields = dict(record.fields)
    try:
        _check_prompt(_required(fields, "prompt_key", config), config)
        if fields.get(config.image_key):
            raise DataError(f"it has {config.image_key}, and hpo trains on text only.")
        for name in ("reward_model", "extra_info"):
            fields[name] = {} if fields.get(name) is None else fields[name]
            if not isinstance(fields[name], dict):
                raise DataError(f"{name} must be an object, not {fields[name]!r:.60}.")
        if config.label_key is not None:
            fields["reward_model"] = fields["reward_model"] | {"ground_truth": _required(fields, "label_key", config)}
        if config.reward_fn_key != "data_source":
            _required(fields, "reward_fn_key", config)
        for name in ("data_source", config.reward_fn_key):
            fields[name] = UNKNOWN_SOURCE if fields.get(name) is None else fields[name]
            if not isinstance(fields[name], str):
                raise DataError(f"{name} must be text, not {fields[name]!r:.60}.")
    except DataError as error:
        raise DataError(f"{record.place}: {error}") from None
    return Record(record.place, fields)


def _required(fields: dict[str, Any], setting: str, config: DataConfig) -> Any:
    column = getattr(config, setting)
    if fields.get(column) is None:
        present = [name for name, value in fields.items() if value is not None]
        raise DataError(
            f"the column {column!r} (data.{setting}) is missing. The row has: {', '.join(present) or 'nothing'}."
            f"{did_you_mean(column, present)}"
        )
    return fields[column]


def _check_prompt(prompt: Any, config: DataConfig) -> None:
    if not isinstance(prompt, str | list):
        raise DataError(f"the prompt must be text or a list of messages, not {prompt!r:.60}.")
    if not prompt:
        raise DataError("the prompt is empty.")
    if isinstance(prompt, str):
        return
    if not config.apply_chat_template:
        raise DataError("the prompt is a list of messages, which needs data.apply_chat_template=true.")
    for number, message in enumerate(prompt, 1):
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise DataError(f"message {number} of the prompt needs a role and content, and is {message!r:.60}.")
        role, content = message["role"], message.get("content")
        meant = unicodedata.normalize("NFKC", role).strip(" .:").lower()
        if meant != role and meant in STANDARD_ROLES:  # A template would print it as typed, or leave the message out.
            raise DataError(f"message {number} of the prompt has the role {role!r}. Write {meant!r}.")
        if isinstance(content, list) and any(not _is_text_part(part) for part in content):
            raise DataError(f"message {number} of the prompt has a part that is not text, and hpo trains on text only.")
        if not isinstance(content, str | list) and not message.get("tool_calls"):
            raise DataError(f"the content of message {number} of the prompt must be text, not {content!r:.60}.")
    if not any(message.get("content") for message in prompt):
        raise DataError("the prompt is empty.")


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
