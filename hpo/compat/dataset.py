"""The base classes of data sets for `data.custom_cls`, and of samplers for `data.sampler`."""

import inspect
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from torch.utils.data import Dataset, Sampler

from hpo.data.layouts import columns_of
from hpo.data.readers import read_records
from hpo.errors import import_extra
from hpo.protocol import DataProto


class RLHFDataset(Dataset[dict[str, Any]]):
    """The files' rows, as a `datasets.Dataset` in `dataframe`. hpo renders, tokenises and filters the items itself."""

    def __init__(
        self, data_files: str | Sequence[str], tokenizer: Any, config: Any, processor: Any = None, max_samples: int = -1
    ) -> None:
        self.data_files = [data_files] if isinstance(data_files, str) else list(data_files)
        self.tokenizer, self.processor, self.config, self.max_samples = tokenizer, processor, config, max_samples
        self.video_key, self.audio_key, self.need_tools_kwargs = "videos", "audios", False
        self._download()
        self._read_files_and_tokenize()

    def __getattr__(self, name: str) -> Any:
        """verl copies the `data` keys, such as `prompt_key`, to attributes."""
        if name.startswith("_") or name not in vars(self).get("config", ()):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return self.config[name]

    def _download(self) -> None:
        """A subclass may fetch its files here."""

    def _read_files_and_tokenize(self) -> None:
        datasets, columns = import_extra("datasets", "hub", "RLHFDataset"), columns_of(self.config)
        rows = [record.fields for file in self.data_files for record in read_records(file, columns=columns)]
        names = dict.fromkeys(name for row in rows for name in row)
        self.dataframe = datasets.Dataset.from_dict({name: [row.get(name) for row in rows] for name in names})

    def maybe_filter_out_long_prompts(self, dataframe: Any = None) -> Any:
        """Return the rows as they are, because `data.filter_overlong_prompts` acts on the items afterwards."""
        return dataframe

    def _build_messages(self, example: dict[str, Any], key: str | None = None) -> Any:
        return example[key or self.prompt_key]

    def __len__(self) -> int:
        return len(self.dataframe)

    def __getitem__(self, item: int) -> dict[str, Any]:
        row = dict(self.dataframe[item])
        # Older subclasses of verl's take no key, and newer ones need it.
        takes_key = "key" in inspect.signature(self._build_messages).parameters
        messages = self._build_messages(row, *[self.prompt_key] * takes_key)
        info = row.get("extra_info") or {}
        from_info = {name: info.get(name) or {} for name in ("tools_kwargs", "interaction_kwargs")}
        return {"index": info.get("index", 0), **from_info, **row, "raw_prompt": messages, "extra_info": info}


class AbstractSampler(Sampler[int]):
    """A subclass's `__iter__` yields the numbers of rows in `data_source`."""

    def __init__(self, data_source: Sequence[dict[str, Any]], data_config: Any) -> None:
        self.data_source, self.data_config = data_source, data_config


class AbstractCurriculumSampler(AbstractSampler):
    @abstractmethod
    def update(self, batch: DataProto) -> None:
        """Learn from a step's scored samples, before the next step's rows are drawn."""
