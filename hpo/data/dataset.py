"""The rows of a run, checked at load so that a bad one does not stop it hours in."""

import copy
import gc
import json
import logging
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from hpo.config.schema import DataConfig
from hpo.data.dataset_class import records_of_class
from hpo.data.image_cells import ImageSource, Spool
from hpo.data.image_reader import ImageReader
from hpo.data.layouts import columns_of, records_of
from hpo.data.lengths import possibly_overlong_rows
from hpo.data.message_parts import images_in, with_images
from hpo.data.readers import Record, records_with_folders
from hpo.data.rendering import AgentTools, PromptRenderer, as_messages, truncate
from hpo.data.tool_use import DESCRIBED_INSTEAD, TOOLS_COLUMN, Schema, reads_tools_column, row_tools
from hpo.errors import DataError
from hpo.families.vision import VISION_KEY, Vision
from hpo.images.picture import Picture
from hpo.images.token_ids import by_key

logger = logging.getLogger(__name__)

_ENCODE_BATCH = 256


@dataclass(frozen=True, eq=False)
class Prompt:
    token_ids: np.ndarray  # Those of images are negative: see `hpo.images.token_ids`.
    fields: dict[str, Any]  # The row's other columns, and its messages as `raw_prompt`.
    place: str
    messages: Sequence[dict[str, Any]] = ()  # For agents, and for models that have their own chat template.
    tools: Sequence[Schema] = ()  # The tool schemas listed in `token_ids`: the agent's and the row's own.
    images: Sequence[Picture] = ()  # The pictures in `messages`.

    @property
    def label(self) -> Any:
        """Return the row's ground truth, or None."""
        return (self.fields.get("reward_model") or {}).get("ground_truth")


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Pause garbage collection. Rows have no cycles, and scanning millions of them takes longer than reading them."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.unfreeze()  # The new objects are now in the oldest generation, so the next two collections skip them.
        if was_enabled:
            gc.enable()


@_without_collecting()
def load_records(config: DataConfig, training: bool, tokenizer: Any = None) -> list[Record]:
    """Read and check the rows. The tokenizer is only for a `data.custom_cls`."""
    spool, rows = Spool(), _rows(config, training, tokenizer)
    return [each for folder, row in rows for each in records_of(row, config, folder, spool)]


def stored_records(config: DataConfig, wanted: Sequence[Record], loaded: Sequence[Record]) -> Iterator[Record]:
    """Read some of the `loaded` training rows again, and yield them as their files have them."""
    kept = set(map(id, wanted))
    return (row for (_, row), record in zip(_rows(config, training=True), loaded, strict=True) if id(record) in kept)


def _rows(config: DataConfig, training: bool, tokenizer: Any = None) -> Iterator[tuple[Path, Record]]:
    sources, cap = (
        (config.train_files, config.train_max_samples) if training else (config.val_files, config.val_max_samples)
    )
    if config.custom_cls.path:
        yield from ((Path(), record) for record in records_of_class(config, sources, cap, tokenizer))
        return
    splits, count = ("train",) if training else ("validation", "test"), 0
    for source in sources:
        before, room = count, None if cap < 0 else cap - count
        for row in islice(records_with_folders(source, splits, columns_of(config)), room):
            count += 1
            yield row
        if count == before and room != 0:
            raise DataError(f"{source} has no rows.")


def has_images(records: Sequence[Record], config: DataConfig) -> bool:
    return any(images_in(record.fields[config.prompt_key]) for record in records)


class PromptDataset:
    """The prompts of a data set, held as text. They are tokenised, and their images loaded, when they are drawn."""

    def __init__(
        self,
        records: Sequence[Record],
        tokenizer: Any,
        config: DataConfig,
        agent_tools: AgentTools | None = None,
        vision: Vision | None = None,
        tool_format: str = "auto",
    ) -> None:
        self._config = config
        self._renderer = PromptRenderer(tokenizer, config, agent_tools, vision=vision, tool_format=tool_format)
        outlined = self._outlined(records)
        of_rows = (images_in(record.fields[config.prompt_key]) for record in outlined if outlined is not records)
        self.image_tokens = max((sum(each.tokens for each in row) for row in of_rows), default=0)  # In one row.
        self._remark_on_tools([record for record in records if record.fields.get(TOOLS_COLUMN)])
        self.records = self._usable(records, outlined)
        self.dropped = len(records) - len(self.records)

    def _usable(self, records: Sequence[Record], outlined: Sequence[Record]) -> list[Record]:
        lengths_matter = self._config.filter_overlong_prompts or self._config.truncation == "error"
        return self._within_limit(records, outlined) if lengths_matter else list(records)

    def _outlined(self, records: Sequence[Record]) -> Sequence[Record]:
        """Open every image, and return the rows with pictures that have only a size. That decides their lengths."""
        if not has_images(records, self._config):
            return records
        batches = (records[start : start + _ENCODE_BATCH] for start in range(0, len(records), _ENCODE_BATCH))
        return [record for batch in batches for record in self._with_pictures(batch, ImageReader.outline)]

    def _with_pictures(
        self, records: Sequence[Record], read: Callable[[ImageReader, ImageSource], Picture]
    ) -> list[Record]:
        key, images = self._config.prompt_key, self._renderer.images

        def changed(record: Record) -> Record:
            if not images_in(prompt := record.fields[key]):
                return record
            if images is None:
                raise DataError(f"{record.place}: it has images, and {VISION_KEY} is false.")
            try:
                messages = with_images(prompt, lambda part: read(images.reader, part["image"]))
            except DataError as error:
                raise DataError(f"{record.place}: {error}") from None
            return Record(record.place, record.fields | {key: messages})

        with ThreadPoolExecutor(thread_name_prefix="hpo-images") as threads:  # Pillow lets other threads run.
            return list(threads.map(changed, records))

    def _remark_on_tools(self, records: Sequence[Record]) -> None:
        """Log the reason if the tools column of these rows does not reach the chat template."""
        unused = f"the {TOOLS_COLUMN} column is not shown to the model, because"
        if records and not reads_tools_column(self._config):
            why = "another key names it" if self._renderer.uses_template else "data.apply_chat_template is false"
            logger.info(f"{records[0].place}: {unused} {why}.")
        elif other := next((record for record in records if row_tools(record.fields) is None), None):
            logger.info(f"{other.place}: {unused} it holds no schemas: {other.fields[TOOLS_COLUMN]!r:.60}")
        elif records and not self._renderer.takes_tools:
            logger.info(DESCRIBED_INSTEAD)

    def _within_limit(self, records: Sequence[Record], outlined: Sequence[Record]) -> list[Record]:
        config, too_long = self._config, set()
        limit = config.max_prompt_length
        doubtful = possibly_overlong_rows(outlined, self._renderer, config.prompt_key, limit)
        for start in range(0, len(doubtful), _ENCODE_BATCH):
            rows = doubtful[start : start + _ENCODE_BATCH]
            for row, ids in zip(rows, self._renderer.encode([outlined[row] for row in rows]), strict=True):
                if len(ids) <= limit:
                    continue
                if not config.filter_overlong_prompts:
                    raise self._too_long(records[row], len(ids), "data.filter_overlong_prompts=true or ")
                too_long.add(row)
        kept = [record for row, record in enumerate(records) if row not in too_long]
        if records and not kept:
            raise DataError(f"Every prompt from {records[0].place} on is over data.max_prompt_length={limit}.")
        return kept

    def _too_long(self, record: Record, tokens: int, other_remedy: str = "") -> DataError:
        return DataError(
            f"{record.place}: the prompt has {tokens} tokens, over data.max_prompt_length="
            f"{self._config.max_prompt_length}. Raise that, or set {other_remedy}data.truncation=left, right or middle."
        )

    def checksum(self) -> int:
        """Return a checksum of the rows in their order, which is the same whatever kind of file they came from."""
        checksum, encode = 0, json.JSONEncoder(sort_keys=True, skipkeys=True, default=repr).encode
        for record in self.records:
            checksum = zlib.crc32(encode(record.fields).encode(), checksum)
        return checksum

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> Prompt:
        return self.prompts([index])[0]

    def prompts(self, indices: Sequence[int]) -> list[Prompt]:
        """Return these rows' prompts. The tokenizer takes a batch on several cores."""
        prompts: list[Prompt] = []
        for start in range(0, len(indices), _ENCODE_BATCH):
            records = [self.records[index] for index in indices[start : start + _ENCODE_BATCH]]
            if self.image_tokens:
                records = self._with_pictures(records, ImageReader.picture)
            prompts += map(self._prompt, records, self._renderer.encode(records))
        return prompts

    def _prompt(self, record: Record, ids: np.ndarray) -> Prompt:
        config = self._config
        if len(ids) > config.max_prompt_length and config.truncation == "error":
            raise self._too_long(record, len(ids))  # The load-time upper bound underestimated this row.
        fields = copy.deepcopy(record.fields)  # A reward manager's changes must not reach the next epoch.
        messages = as_messages(fields.pop(config.prompt_key))
        if config.return_raw_chat:
            fields["raw_prompt"] = copy.deepcopy(messages)
        pictures, images = images_in(messages), self._renderer.images
        ids = truncate(
            ids, config.max_prompt_length, config.truncation, images.extents(ids, by_key(pictures)) if images else ()
        )
        if not len(ids):
            raise DataError(f"{record.place}: nothing is left of the prompt, since truncation cuts no image in two.")
        return Prompt(ids, fields, record.place, messages, self._renderer.tools_of(fields), pictures)
