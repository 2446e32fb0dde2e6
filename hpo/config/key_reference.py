"""The table of keys that `--help` prints and `make docs` writes to docs/configuration.md."""

import json
import sys
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

from hpo.config.keys import KeyInfo, walk
from hpo.config.schema import Config
from hpo.config.sft_dialect import OLD_SPELLINGS, SFTDialect
from hpo.config.verl_aliases import ALIASES, REFUSED, REFUSED_VALUES, UNUSED, VALUE_ALIASES

_GROUPED = "actor_rollout_ref"
_KEY_COLUMNS = ("Key", "Default", "Meaning")


def key_reference() -> str:
    """Return the reference as Markdown, with a table for each group of keys."""
    keys = sorted(walk(Config()), key=lambda entry: not _group(entry[0]))
    tables = []
    for group, entries in groupby(keys, key=lambda entry: _group(entry[0])):
        rows = (_key_row(name.removeprefix(f"{group}."), default, info) for name, default, info in entries)
        tables.append(_table(group or "Top level", _KEY_COLUMNS, rows))
    tables.append(_table("Other spellings", ("Spelling", "Key"), _spelling_rows()))
    unused = (f"| {_listed(names)} | {reason} |" for reason, names in UNUSED.items())
    tables.append(_table("Accepted and unused", ("Keys", "Reason"), unused))
    tables.append(_table("Refused", ("Keys", "Accepted as", "Reason"), _refusal_rows()))
    return "\n\n".join(tables)


def sft_key_reference(whole: bool = True) -> str:
    """Return SFT's keys as Markdown. Unless `whole`, those that are just as in an RL job are left out."""
    dialect, of_rl = SFTDialect(), {name: (default, info) for name, default, info in walk(Config())}
    keys = [entry for entry in walk(dialect.schema()) if dialect.takes(entry[0])]
    shown = (entry for entry in keys if whole or of_rl.get(entry[0]) != entry[1:])
    rows = [_key_row(dialect.respelt(name), default, info) for name, default, info in shown]
    spellings = (f"| `{old}` | `{new}` |" for old, new in OLD_SPELLINGS.items())
    return f"{_table('SFT', _KEY_COLUMNS, rows)}\n\n{_table('Older spellings in SFT', ('Spelling', 'Key'), spellings)}"


def manual_page() -> str:
    parts = ("# Configuration", "Written from the schema by `make docs`.", key_reference(), sft_key_reference(False))
    return "\n\n".join(parts) + "\n"


def _key_row(name: str, default: Any, info: KeyInfo) -> str:
    return f"| `{name}` | `{_as_typed(default)}` | {_meaning(info)} |"


def _table(title: str, columns: tuple[str, ...], rows: Iterable[str]) -> str:
    return "\n".join([f"## {title}", "", f"| {' | '.join(columns)} |", "|-" * len(columns) + "|", *rows])


def _spelling_rows() -> Iterator[str]:
    yield from (f"| `{alias}` | `{real}` |" for alias, real in ALIASES.items())
    for name, values in VALUE_ALIASES.items():
        yield from (f"| `{name}={alias}` | `{name}={real}` |" for alias, real in values.items())


def _refusal_rows() -> Iterator[str]:
    for reason, names, harmless in REFUSED:
        yield f"| {_listed(names)} | {_listed(map(_as_typed, harmless))} | {reason} |"
    for name, values in REFUSED_VALUES.items():
        for reason, same in groupby(values, key=values.__getitem__):
            yield f"| {_listed(f'*.{name}={value}' for value in same)} | | {reason} |"


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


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
    return f"{info.meaning}: {_listed(info.choices)}" if info.choices else info.meaning


if __name__ == "__main__":
    sys.stdout.write(manual_page())
