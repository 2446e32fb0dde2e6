"""The rows of a `data.custom_cls`, which is a data set class with verl's constructor."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from hpo.config.schema import DataConfig
from hpo.data.readers import Record, plain_values
from hpo.errors import DataError, as_config_error
from hpo.plugins import import_object

# hpo tokenises the messages itself, so whatever a class has computed from them is left out.
_DERIVED = ("input_ids", "attention_mask", "position_ids", "raw_prompt_ids", "dummy_tensor", "raw_prompt")


def records_of_class(config: DataConfig, sources: Sequence[str], cap: int, tokenizer: Any) -> Iterator[Record]:
    """Build the class, and read each of its items once."""
    name = str(config.custom_cls.name)
    dataset_class = import_object(str(config.custom_cls.path), name)
    offered = {"tokenizer": tokenizer, "processor": None, "config": config, "max_samples": cap}
    with as_config_error(f"Building {name} (data.custom_cls)"):
        named = inspect.signature(dataset_class).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in named.values())
        arguments = {key: value for key, value in offered.items() if takes_any or key in named}
        # A class that only passes its keywords on has no place for the files by position.
        if takes_any and not any(each.kind is each.POSITIONAL_OR_KEYWORD for each in named.values()):
            dataset = dataset_class(data_files=list(sources), **arguments)
        else:
            dataset = dataset_class(list(sources), **arguments)
        count = len(dataset) if cap < 0 else min(len(dataset), cap)
    if not count:
        raise DataError(f"{name} has no rows for {', '.join(sources)}.")
    for index in range(count):
        with as_config_error(f"Reading {(place := f'{name}, item {index}')}"):
            item = dataset[index]
        if not isinstance(item, Mapping):
            raise DataError(f"{place}: an item must be a dictionary of columns, not {item!r:.60}")
        fields = {key: value for key, value in item.items() if key not in _DERIVED}
        if item.get("raw_prompt") is not None:
            fields[config.prompt_key] = item["raw_prompt"]
        elif "input_ids" in item and not fields.keys() & {config.prompt_key, config.get("messages_key")}:
            raise DataError(
                f"{place} has only token ids. hpo needs its messages, as raw_prompt or {config.prompt_key}."
            )
        yield Record(place, plain_values(fields))
