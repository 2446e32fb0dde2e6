"""The rows of a run, checked at load so that a bad one does not stop it hours in."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from hpo.config.schema import DataConfig
from hpo.data.readers import Record, read_records
from hpo.data.rendering import PromptRenderer, as_messages, truncate
from hpo.data.rows import standardise
from hpo.errors import DataError

_ENCODE_BATCH = 256


@dataclass(frozen=True, eq=False)
class Prompt:
    token_ids: np.ndarray
    fields: dict[str, Any]  # The row's other columns, and its messages as `raw_prompt`.
    place: str
    messages: Sequence[dict[str, Any]] = ()  # For an agent, or a model that has a template of its own.

    @property
    def label(self) -> Any:
        """The row's ground truth, or None."""
        return (self.fields.get("reward_model") or {}).get("ground_truth")


def load_records(config: DataConfig, training: bool) -> list[Record]:
    sources, cap = (
        (config.train_files, config.train_max_samples) if training else (config.val_files, config.val_max_samples)
    )
    records: list[Record] = []
    for source in sources:
        room = None if cap < 0 else cap - len(records)
        rows = islice(read_records(source, ("train",) if training else ("validation", "test")), room)
        read = [standardise(record, config) for record in rows]
        if not read and room != 0:
            raise DataError(f"{source} has no rows.")
        records += read
    return records


class PromptDataset:
    """Holds text, and tokenises a prompt when it is drawn."""

    def __init__(self, records: Sequence[Record], tokenizer: Any, config: DataConfig) -> None:
        self._config = config
        self._renderer = PromptRenderer(tokenizer, config)
        lengths_matter = config.filter_overlong_prompts or config.truncation == "error"
        self.records = self._within_limit(records) if lengths_matter else list(records)
        self.dropped = len(records) - len(self.records)

    def _within_limit(self, records: Sequence[Record]) -> list[Record]:
        kept, limit = [], self._config.max_prompt_length
        for start in range(0, len(records), _ENCODE_BATCH):
            batch = records[start : start + _ENCODE_BATCH]
            for record, ids in zip(batch, self._renderer.encode(batch), strict=True):
                if len(ids) <= limit:
                    kept.append(record)
                elif not self._config.filter_overlong_prompts:
                    raise DataError(
                        f"{record.place}: the prompt has {len(ids)} tokens, over data.max_prompt_length={limit}. Raise "
                        "that, or set data.filter_overlong_prompts=true or data.truncation=left, right or middle."
                    )
        if records and not kept:
            raise DataError(f"Every prompt from {records[0].place} on is over data.max_prompt_length={limit}.")
        return kept

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> Prompt:
        record, config = self.records[index], self._config
        (ids,) = self._renderer.encode([record])
        fields = copy.deepcopy(record.fields)  # What a reward manager changes must not reach the next epoch.
        messages = as_messages(fields.pop(config.prompt_key))
        if config.return_raw_chat:
            fields["raw_prompt"] = copy.deepcopy(messages)
        return Prompt(truncate(ids, config.max_prompt_length, config.truncation), fields, record.place, messages)
