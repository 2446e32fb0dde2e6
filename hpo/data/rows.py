"""Checking a row, and bringing it into verl's layout."""

import math
import unicodedata
from pathlib import Path
from typing import Any

from hpo.config.schema import DataConfig
from hpo.data.cells import stored_object, stored_prompt, take_flattened
from hpo.data.image_cells import CellReader, Spool
from hpo.data.message_parts import images_in, is_image_part, refuse_media_columns, refuse_video_and_audio, with_sources
from hpo.data.readers import Record
from hpo.data.tool_use import TOOLS_COLUMN, reads_tools_column, row_tools
from hpo.errors import DataError, did_you_mean

_NO_IMAGES: tuple[Any, ...] = (None, "", "[]", [], 0, {})
UNKNOWN_SOURCE = "unknown"
STANDARD_ROLES = ("system", "user", "assistant", "tool")


def known_columns(config: DataConfig) -> list[str]:
    """Return the columns that hpo itself reads, starting with the prompt's."""
    named = [config.prompt_key, config.label_key, config.reward_fn_key, config.image_key]
    return [*filter(None, named), "data_source", "reward_model", "extra_info", "agent_name", TOOLS_COLUMN]


def standardise(record: Record, config: DataConfig, folder: Path = Path(), spool: Spool | None = None) -> Record:
    """Check the row and give it `data_source`, `extra_info` and `reward_model`, whose `ground_truth` may be missing.

    Its images move into its messages, as `ImageSource`s. Paths start from `folder`, and bytes go to `spool`.
    """
    fields = record.fields
    try:
        prompt = _required(fields, "prompt_key", config)
        prompt = fields[config.prompt_key] = stored_prompt(prompt) if isinstance(prompt, str) else prompt
        _check_prompt(prompt, config)
        refuse_media_columns(fields)
        if images_in(prompt) or fields.get(config.image_key) not in _NO_IMAGES:
            if not config.apply_chat_template:
                raise DataError("it has images, which need data.apply_chat_template=true.")
            reader = CellReader(config.fetch_image_urls, folder, spool)
            cells = fields.pop(config.image_key, None)
            fields[config.prompt_key] = with_sources(prompt, cells, config.image_key, reader)
        if TOOLS_COLUMN in fields and reads_tools_column(config):
            row_tools(fields)  # Called only as a check. Reward managers get the column unchanged.
        label = None if config.label_key is None else _required(fields, "label_key", config)
        if config.reward_fn_key != "data_source":
            _required(fields, "reward_fn_key", config)
        for name in ("data_source", config.reward_fn_key):
            if fields.get(name) is None:
                fields[name] = UNKNOWN_SOURCE
            elif not isinstance(fields[name], str):
                raise DataError(f"{name} must be text, not {fields[name]!r:.60}.")
        for name in ("reward_model", "extra_info"):
            if not isinstance(fields.get(name), dict):
                fields[name] = _as_object(fields, name)
        if label is not None:
            fields["reward_model"] = fields["reward_model"] | {"ground_truth": label}
        if isinstance(truth := fields["reward_model"].get("ground_truth"), float) and math.isnan(truth):
            raise DataError("the ground truth is NaN, which is how pandas writes one that is missing.")
    except DataError as error:
        raise type(error)(f"{record.place}: {error}") from None
    return record


def _as_object(fields: dict[str, Any], name: str) -> dict[str, Any]:
    value = fields.get(name)
    value = stored_object(value, name) if isinstance(value, str) else value
    if value is None:
        return take_flattened(fields, name)
    if not isinstance(value, dict):
        raise DataError(f"{name} must be an object, not {value!r:.60}.")
    return value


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
    if isinstance(prompt, list):
        if prompt and not config.apply_chat_template:
            raise DataError("the prompt is a list of messages, which needs data.apply_chat_template=true.")
        has_text = False
        for number, message in enumerate(prompt, 1):
            _check_message(message, number)
            has_text = has_text or bool(message.get("content"))
    elif isinstance(prompt, str):
        has_text = bool(prompt)
    else:
        raise DataError(f"the prompt must be text or a list of messages, not {prompt!r:.60}.")
    if not has_text:
        raise DataError("the prompt is empty.")


def _check_message(message: Any, number: int) -> None:
    if not isinstance(message, dict) or not isinstance(role := message.get("role"), str):
        raise DataError(f"message {number} of the prompt needs a role and content, and is {message!r:.60}.")
    if role not in STANDARD_ROLES:
        meant = unicodedata.normalize("NFKC", role[:100]).strip(" .:").lower()
        if meant in STANDARD_ROLES:  # A template would print it as typed, or leave the message out.
            raise DataError(f"message {number} of the prompt has the role {role!r}. Write {meant!r}.")
    if isinstance(content := message.get("content"), str):
        return
    if isinstance(content, list):
        for part in content:
            refuse_video_and_audio(part)
            if not (_is_text_part(part) or is_image_part(part)):
                raise DataError(
                    f"message {number} of the prompt has a part that is not text or an image: {part!r:.60}."
                )
    elif content is not None or not message.get("tool_calls"):
        raise DataError(f"the content of message {number} of the prompt must be text, not {content!r:.60}.")


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
