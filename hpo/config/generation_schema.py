"""The keys of `hpo generate`: those of an RL job, and the file to write."""

from dataclasses import dataclass
from typing import ClassVar

from hpo.config.keys import key, section
from hpo.config.schema import Config, DataConfig, JobKind

OUTPUT_SUFFIXES = (".parquet", ".jsonl")


@dataclass
class GenerationDataConfig(DataConfig):
    output_path: str | None = key(None, "The .parquet or .jsonl file that gets the samples")


@dataclass
class GenerationConfig(Config):
    kind: ClassVar[JobKind] = "generate"

    data: GenerationDataConfig = section(GenerationDataConfig)
