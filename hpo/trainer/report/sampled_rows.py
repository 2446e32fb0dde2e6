"""A row of the data together with its samples, as `hpo generate` writes it and SFT reads it."""

from typing import Any

import numpy as np

from hpo.agents import StopReason
from hpo.agents.splicing import decode
from hpo.agents.structured import without_own_keys
from hpo.batch.groups import Group, Sample
from hpo.config.schema import DataConfig
from hpo.data.chats import CHATS, FINISHED, RESPONSES, SCORES
from hpo.data.control_tokens import unescaped
from hpo.data.message_parts import PLACEHOLDER, Message, images_in, is_image_part, text_of
from hpo.data.readers import Record
from hpo.data.tool_use import TOOLS_COLUMN


def with_samples(stored: Record, group: Group, config: DataConfig, tokenizer: Any) -> dict[str, Any]:
    """Return the row's columns as they were stored, and a list of what each sample said and scored."""
    samples, prompt = group.samples, group.samples[0].prompt
    row = {name: value for name, value in stored.fields.items() if name not in (SCORES, CHATS)}
    if prompt.images:  # A path to an image might lead nowhere from the new file.
        row[config.prompt_key] = [*map(_with_placeholders, prompt.messages)]
        row[config.image_key] = [picture.data_url() for picture in images_in(prompt.messages)]
    if prompt.tools:
        row[TOOLS_COLUMN] = list(prompt.tools)
    row |= {RESPONSES: [_response(each, tokenizer) for each in samples], FINISHED: [*map(_is_finished, samples)]}
    if not all(sample.is_unscored for sample in samples):
        row[SCORES] = [sample.shown_score for sample in samples]
    chats = [*map(_chat, samples)]
    if any(chat is not None for chat in chats):
        row[CHATS] = chats
    return row


def _is_finished(sample: Sample) -> bool:
    trajectory = sample.trajectory
    has_ended = bool(trajectory.turns) and trajectory.stop_reason is StopReason.STOP and trajectory.limit != "length"
    return has_ended and not (sample.error and sample.failed_part == "agent")


def _response(sample: Sample, tokenizer: Any) -> str:
    """Return the transcript without its last end token. Other special tokens stay, since some are a reply's markup."""
    ids = sample.trajectory.plain(sample.trajectory.transcript_ids).tolist()
    has_ending = _is_finished(sample) and not tokenizer.decode(ids[-1:], skip_special_tokens=True)
    return decode(tokenizer, ids[:-1] if has_ending else ids)


def _chat(sample: Sample) -> list[Message] | None:
    """Return the episode's messages, unless it is one reply to the row's prompt. They are empty if they miss a turn."""
    rows, turns, prompt = sample.trajectory.rows, len(sample.trajectory.turns), sample.prompt.messages
    if turns == 0 or (turns == 1 and np.array_equal(rows[0].prompt_ids, sample.prompt.token_ids)):
        return None
    chat, replies = [], 0
    for at, message in enumerate(map(without_own_keys, sample.chat)):
        is_given = at < len(prompt) and message == prompt[at]
        content = [*map(_with_data_url, message["content"])] if images_in([message]) else unescaped(text_of(message))
        chat.append(message | {"content": content})
        if message["role"] == "assistant" and is_given:
            chat[-1]["weight"] = 0
        replies += message["role"] == "assistant" and not is_given
    return chat if replies == turns else []


def _with_placeholders(message: Message) -> Message:
    if not isinstance(content := message.get("content"), list):
        return message
    return message | {"content": "".join(PLACEHOLDER if is_image_part(part) else part["text"] for part in content)}


def _with_data_url(part: dict[str, Any]) -> dict[str, Any]:
    return {"type": "image", "image": part["image"].data_url()} if is_image_part(part) else part
