"""SFT's chats as finished episodes."""

import logging
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from hpo.agents.trajectory import Trajectory
from hpo.batch.groups import Sample
from hpo.config.sft_schema import SFTDataConfig
from hpo.data.chats import REPLIES
from hpo.data.dataset import Prompt, PromptDataset
from hpo.data.image_reader import ImageReader
from hpo.data.lengths import possibly_overlong_rows
from hpo.data.message_parts import images_in
from hpo.data.readers import Record
from hpo.data.rendering import truncate
from hpo.engines.engine import Generation, StopReason
from hpo.errors import DataError
from hpo.families.vision import Vision
from hpo.images.token_ids import by_key, runs_of
from hpo.sft.replies import Exchange, ReplyTexts
from hpo.tracking.terminal import warn

logger = logging.getLogger(__name__)

_ALWAYS_CHECKED = 16  # So that a template which does not suit the data fails at start-up.
_ADDED_TOKENS = 32  # An allowance for what a reply has beyond its message, such as the tags of its reasoning.
_Turn = tuple[np.ndarray, np.ndarray]  # A context and its reply.


class ChatDataset(PromptDataset):
    """The chats of a data set, held as text. They are tokenised, and their images loaded, when they are drawn."""

    _config: SFTDataConfig

    def __init__(
        self,
        records: Sequence[Record],
        tokenizer: Any,
        config: SFTDataConfig,
        end_token_ids: Collection[int],
        vision: Vision | None = None,
        tool_format: str = "auto",
    ) -> None:
        self._end_token_ids = end_token_ids
        super().__init__(_chosen(records), tokenizer, config, None, vision, tool_format)

    def samples(self, indices: Sequence[int], uids: Iterable[str]) -> list[Sample]:
        records = [self.records[index] for index in indices]
        if self.image_tokens:
            records = self._with_pictures(records, ImageReader.picture)
        return [*map(self._sample, records, uids)]

    def _usable(self, records: Sequence[Record], outlined: Sequence[Record]) -> list[Record]:
        self._texts = ReplyTexts(self._renderer, self._end_token_ids)
        config, left_out, emptied = self._config, set(), []
        for row in self._doubtful(outlined):
            whole = self._trajectory(outlined[row])
            if config.filter_overlong_prompts and _longest(whole) > config.max_length:
                left_out.add(row)
            elif not self._within_length(whole, records[row]).rows:
                left_out.add(row)
                emptied.append(records[row].place)
        if len(left_out) == len(records):
            raise DataError(
                f"Within data.max_length={config.max_length}, no row from {records[0].place} on has a reply."
            )
        if emptied:
            more = f", and {len(emptied) - 5:,} more" if len(emptied) > 5 else ""
            warn(
                f"cut to data.max_length={config.max_length}, these rows have nothing to train, and are left out: "
                f"{'; '.join(emptied[:5])}{more}."
            )
        return [record for row, record in enumerate(records) if row not in left_out]

    def _doubtful(self, records: Sequence[Record]) -> Iterable[int]:
        """Return the rows to tokenise at start-up: the first few, and those that may be too long."""
        config, every_row = self._config, range(len(records))
        if not config.apply_chat_template:
            return every_row
        try:
            long = possibly_overlong_rows(records, self._renderer, config.prompt_key, config.max_length - _ADDED_TOKENS)
        except DataError:  # The template may refuse a chat as it is stored, and still take each reply's context.
            return every_row
        return sorted({*every_row[:_ALWAYS_CHECKED], *long})

    def _sample(self, record: Record, uid: str) -> Sample:
        trajectory = self._within_length(self._trajectory(record), record)
        if not trajectory.rows:  # The bound at start-up underestimated this row.
            raise DataError(
                f"{record.place}: cut to data.max_length={self._config.max_length}, it has nothing to train."
            )
        prompt = Prompt(trajectory.rows[0].prompt_ids, {}, record.place, images=list(trajectory.images.values()))
        sample = Sample(uid, prompt, trajectory)
        sample.leave_unscored()
        return sample

    def _trajectory(self, record: Record) -> Trajectory:
        messages, tools = record.fields[self._config.prompt_key], self._renderer.tools_of(record.fields)
        try:
            exchanges = list(self._texts.exchanges(messages, record.fields[REPLIES], tools))
            for exchange in exchanges:  # A lone surrogate makes the tokenizer fail without saying where.
                "".join(exchange).encode()
        except Exception as error:  # A template is a program, and may raise anything.
            raise DataError(f"{record.place}: cannot render the chat: {error}") from error
        return _of_turns(self._encoded(exchanges), Trajectory(images=by_key(images_in(messages))))

    def _encoded(self, exchanges: Iterable[Exchange]) -> Iterator[_Turn]:
        """Tokenise each exchange. A context keeps its own ids, since the model sees them before it writes."""
        renderer, done, done_ids = self._renderer, Exchange("", "", ""), np.empty(0, np.int64)
        for each in exchanges:
            if done.ending and each.context.startswith(known := done.context + done.reply):
                new = done.ending + each.context[len(known) :]
                parts = (renderer.encode_part(text)[1:] for text in (new, new + each.reply))
                context, both = (np.concatenate([done_ids, np.array(part, np.int64)]) for part in parts)
            else:
                context, both = renderer.encode_texts([each.context, each.context + each.reply])
            reply = both[len(context) :]
            if not np.array_equal(both[: len(context)], context):  # A token would span the two.
                reply = np.array(renderer.encode_part(each.ending + each.reply)[1:], np.int64)
            yield context, reply
            done, done_ids = each, np.concatenate([context, reply])

    def _within_length(self, whole: Trajectory, record: Record) -> Trajectory:
        config = self._config
        if (longest := _longest(whole)) <= config.max_length:
            return whole
        if config.truncation == "error":
            raise DataError(
                f"{record.place}: a reply and its context have {longest} tokens, over data.max_length="
                f"{config.max_length}. Raise that, or set data.filter_overlong_prompts=true or data.truncation=left, "
                "right or middle."
            )
        return _of_turns(self._cut_turns(whole), Trajectory(images=whole.images, limit="length"))

    def _cut_turns(self, whole: Trajectory) -> Iterator[_Turn]:
        config, images = self._config, self._renderer.images
        for row in whole.rows:
            ids = np.concatenate([row.prompt_ids, row.response_ids])
            pictures = images.extents(ids, whole.images) if images else ()
            kept = truncate(np.arange(len(ids)), config.max_length, config.truncation, pictures)
            ids, trained = ids[kept], np.pad(row.trained, (len(row.prompt_ids), 0))[kept]
            trained[:1] = False  # Nothing predicts the first token.
            for reply in runs_of(trained):
                yield ids[: reply.start], ids[reply.start : reply.stop]


def _chosen(records: Sequence[Record]) -> list[Record]:
    """Leave out the generated samples that should not be imitated."""
    reasons = Counter(record.fields[REPLIES].left_out_because for record in records)
    counts = ", and ".join(f"{number:,} because {reason}" for reason, number in reasons.items() if reason)
    if not reasons[None]:
        raise DataError(f"Every response from {records[0].place} on is left out: {counts}.")
    if counts:
        logger.info(f"Of {len(records):,} responses, some are left out: {counts}.")
    return [record for record in records if not record.fields[REPLIES].left_out_because]


def _of_turns(turns: Iterable[_Turn], trajectory: Trajectory) -> Trajectory:
    for context, reply in turns:
        zeros = np.zeros(len(reply), np.int32)
        given = Generation(token_ids=reply, log_probs=zeros, versions=zeros, stop_reason=StopReason.STOP)
        trajectory.add_turn(context, given)
    return trajectory


def _longest(trajectory: Trajectory) -> int:
    return max(map(len, trajectory.rows))
