"""The rows of a `data.custom_cls`, which is a data set class with verl's constructor."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from hpo.config.schema import DataConfig
from hpo.data.readers import Record, plain_values
from hpo.errors import DataError, as_config_error
from hpo.plugins import import_object
from hpo.plugins.parameters import may_read, takes

logger = logging.getLogger(__name__)

# hpo tokenises the messages itself, so whatever a class has computed from them is left out.
_DERIVED = ("input_ids", "attention_mask", "position_ids", "raw_prompt_ids", "dummy_tensor", "raw_prompt")
_FOR_AGENTS = ("tools_kwargs", "interaction_kwargs")  # verl reads them from the item, and hpo from its extra_info.


def records_of_class(config: DataConfig, sources: Sequence[str], cap: int, tokenizer: Any) -> Iterator[Record]:
    """Build the class, and read each of its items once."""
    name = str(config.custom_cls.name)
    dataset_class = import_object(str(config.custom_cls.path), name)
    offered = {"tokenizer": tokenizer, "processor": None, "config": config, "max_samples": cap}
    with as_config_error(f"Building {name} (data.custom_cls)"):
        arguments = {key: value for key, value in offered.items() if takes(dataset_class, key)}
        if takes(dataset_class, "data_files"):
            dataset = dataset_class(data_files=list(sources), **arguments)
        else:
            dataset = dataset_class(list(sources), **arguments)
        count = len(dataset) if cap < 0 else min(len(dataset), cap)
    if hasattr(dataset, "on_batch_end"):
        logger.warning(f"Warning: {name}.on_batch_end is never called, since rows are read once. See data.sampler.")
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
        if for_agents := {key: fields[key] for key in _FOR_AGENTS if fields.get(key)}:
            fields["extra_info"] = (fields.get("extra_info") or {}) | for_agents
        yield Record(place, plain_values(fields))


def warn_of_unread_keys(config: DataConfig) -> None:
    """Warn of each key of the user's own that neither class can be reading, since it may be a misspelt one of hpo's."""
    files = [(config.custom_cls.path, config.custom_cls.name), (config.sampler.class_path, config.sampler.class_name)]
    classes = [import_object(path, str(name)) for path, name in files if path]
    for key in config.custom_kwargs if classes else ():
        if not any(may_read(each, key) for each in classes):
            logger.warning(f"Warning: data.{key} is not one of hpo's keys, and no file of your data classes names it.")
