"""The table of keys that `--help` prints and `make docs` writes to docs/keys.md."""

import json
from itertools import groupby
from typing import Any

from hpo.config.keys import KeyInfo, walk
from hpo.config.schema import Config
from hpo.config.spellings import ALIASES

_GROUPED = "actor_rollout_ref"


def key_reference() -> str:
    """Markdown with a table for each group of keys."""
    keys = sorted(walk(Config()), key=lambda entry: not _group(entry[0]))
    tables = []
    for group, entries in groupby(keys, key=lambda entry: _group(entry[0])):
        rows = [
            f"| `{name.removeprefix(f'{group}.')}` | `{_as_typed(default)}` | {_meaning(info)} |"
            for name, default, info in entries
        ]
        tables.append("\n".join([f"## {group or 'Top level'}", "", "| Key | Default | Meaning |", "|-|-|-|", *rows]))
    aliases = [f"| `{alias}` | `{real}` |" for alias, real in ALIASES.items()]
    return "\n\n".join([*tables, "\n".join(["## Other spellings", "", "| Spelling | Key |", "|-|-|", *aliases])])


def _group(name: str) -> str:
    parts = name.split(".")
    depth = 2 if parts[0] == _GROUPED else 1
    return ".".join(parts[:depth]) if len(parts) > depth else ""


def _as_typed(value: Any) -> str:
    return json.dumps(value, separators=(",", ":")).replace('"', "")


def _meaning(info: KeyInfo) -> str:
    if info.is_hint:
        return f"Unused: {info.meaning}"
    if info.is_off:
        return f"Must stay off: {info.meaning}"
    return f"{info.meaning}: {', '.join(f'`{choice}`' for choice in info.choices)}" if info.choices else info.meaning


if __name__ == "__main__":
    print(f"# Keys\n\nWritten from the schema by `make docs`.\n\n{key_reference()}")
