"""The command line that the recipes' data generators share."""

import argparse
import json
import logging
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from hpo import atomic
from hpo.seeding import derive_seed

logger = logging.getLogger(__name__)

MakeRow = Callable[[random.Random, argparse.Namespace], dict[str, Any]]


def write_splits(parser: argparse.ArgumentParser, argv: Sequence[str] | None, make_row: MakeRow) -> None:
    """Add the common arguments to `parser`, and write train.jsonl and val.jsonl."""
    parser.add_argument("folder", type=Path)
    parser.add_argument("--train", type=int, default=512, help="training rows")
    parser.add_argument("--val", type=int, default=32, help="validation rows")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(argv)
    draws = {split: draw_for(options.seed, split) for split in ("train", "val")}
    splits = {split: [make_row(draw, options) for _ in range(getattr(options, split))] for split, draw in draws.items()}
    write_rows(parser, options.folder, splits)


def draw_for(seed: int, split: str) -> random.Random:
    return random.Random(derive_seed(seed, split))


def write_rows(parser: argparse.ArgumentParser, folder: Path, splits: Mapping[str, Iterable[dict[str, Any]]]) -> None:
    """Write each split as JSON Lines. If a file is there with other rows, write none of them."""
    texts = {}
    for split, rows in splits.items():
        path = folder.expanduser() / f"{split}.jsonl"
        texts[path] = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        if path.exists() and path.read_bytes() != texts[path].encode():
            parser.error(f"{path} exists with other rows. Remove it, or name another folder")
    for path, text in texts.items():
        atomic.write_text(path, text)
        logger.info(f"Wrote {path}")
