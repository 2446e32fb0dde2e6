"""The kinds of name in `data.train_files` and `data.val_files`."""

import re
from pathlib import Path
from typing import Literal

from hpo.plugins import memory

GENERATED_PREFIX = "generated:"
FILE_SUFFIXES = (".parquet", ".jsonl", ".json", ".csv", ".tsv")
HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(?::(?P<subset>[\w.-]+))?(?:@(?P<split>.+))?")
_OTHER_FILE_SUFFIXES = (".txt", ".arrow", ".pq", ".gz")


def source_kind(source: str) -> Literal["generated", "memory", "file", "hub"]:
    if source.startswith(memory.PREFIX):
        return "memory"
    if source.startswith(GENERATED_PREFIX):
        return "generated"
    looks_like_a_file = source.lower().endswith((*FILE_SUFFIXES, *_OTHER_FILE_SUFFIXES))
    return "hub" if HUB_NAME.fullmatch(source) and not looks_like_a_file and not Path(source).exists() else "file"
