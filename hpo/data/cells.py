"""Parsing the messages and objects that `json.dumps` or pandas has stored as text in a table's cells."""

import ast
import re
import warnings
from typing import Any

from hpo.data import limits
from hpo.data.json_rows import parse_cell
from hpo.errors import DataError

_STARTS_AS_MESSAGES = re.compile(r"""\s*(?:\[\s*)?\{\s*["'](?:role|content|from)["']\s*:""")
_LONGEST_LITERAL = 4_000_000  # Python's own parser can take hundreds of bytes a character.


def stored_prompt(text: str) -> Any:
    """Return the messages that `text` encodes, or the text itself if it does not look like messages."""
    if not _STARTS_AS_MESSAGES.match(text):
        return text
    advice = "Write messages as JSON. If this is meant as text, make it the content of a user message."
    return _parse(text, "the prompt starts as messages do", advice)


def stored_object(text: str, column: str) -> Any:
    if not text.lstrip().startswith("{"):
        return text if text.strip() else None
    return _parse(text, f"{column} starts as an object does", "Write it as JSON.")


def stored_list(cell: Any) -> Any:
    """Return the list that a cell's text encodes, or else the cell itself."""
    if not (isinstance(cell, str) and re.match(r"""\s*\[\s*[]{"']""", cell)):
        return cell
    return _parse(cell, "a cell starts as a list does", "Write it as JSON.")


def stored_value(text: str, column: str) -> Any:
    """Parse the cell of a column that never holds plain text."""
    return _parse(text, f"{column} is text", "Write it as JSON.", may_be_python=True)


def take_flattened(fields: dict[str, Any], column: str) -> dict[str, Any]:
    """Remove columns such as extra_info.index from `fields`, and return the nested object that they make up."""
    whole: dict[str, Any] = {}
    prefix = column + "."
    for name in [name for name in fields if name.startswith(prefix)]:
        *parents, key = name.split(".")[1:]
        inner = whole
        for parent in parents:
            inner = inner.setdefault(parent, {}) if isinstance(inner, dict) else inner
        if not isinstance(inner, dict) or key in inner:
            raise DataError(f"the column {name!r} and another both give a value to the same key.")
        if len(parents) >= limits.MAX_DEPTH:
            raise DataError(limits.TOO_DEEP)
        inner[key] = fields.pop(name)
    return whole


def _parse(text: str, finding: str, advice: str, may_be_python: bool = False) -> Any:
    try:
        return parse_cell(text)
    except DataError:
        raise
    except ValueError as error:
        problem = str(error)
    may_be_python = may_be_python or "'" in text[:100]
    value = _python_literal(text) if may_be_python and len(text) <= _LONGEST_LITERAL else None
    if value is None:
        raise DataError(f"{finding}, and is not valid JSON ({problem}). {advice}")
    if limits.is_too_deep(value, text):
        raise DataError(limits.TOO_DEEP)
    return value


def _python_literal(text: str) -> Any:
    """Parse a Python literal, as `DataFrame.to_csv` writes for lists and dicts, or return None. No code is run."""
    try:
        with warnings.catch_warnings(action="error"):
            return ast.literal_eval(text.strip())
    except (MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        return None
