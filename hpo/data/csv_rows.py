"""Rows from CSV and TSV. Every cell is text, so "007" stays "007"."""

import csv
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple, TextIO

from hpo.data import limits
from hpo.data.text_files import check_decoded
from hpo.errors import DataError, did_you_mean

logger = logging.getLogger(__name__)

_SEPARATORS = {",": "comma", "\t": "tab", ";": "semicolon", "|": "bar"}
_OBJECTS = ("reward_model", "extra_info")  # Columns that may be spread over several, as in extra_info.level.
_HEADER_LINES = 20  # The header must be among this many first non-blank lines.
Columns = Sequence[str | Sequence[str]]


class _Header(NamedTuple):
    line: int
    separator: str
    is_spaced: bool  # As in "prompt, answer".
    names: list[str]  # An unnamed column has "".

    @property
    def advice(self) -> str:
        held = f"a {_SEPARATORS[self.separator]}, a line break or a quote"
        return f'Put a cell that holds {held} in "quotes", and double the quotes inside it.'


def csv_rows(name: str, file: TextIO, columns: Columns, separator: str) -> Iterator[tuple[str, Any]]:
    """Yield each row with its location, leaving out empty cells.

    The header is the first line that names `columns[0]`, which may be a choice of names. It determines the separator.
    """
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_ROW_SIZE + 1))
    lines = _Lines(name, file)
    names = [[each] if isinstance(each, str) else each for each in columns]
    header = _find_header(name, lines, names[0], separator)
    keys = _keys(name, header, [*chain(*names)])
    width = len(keys)
    length = 0  # Trailing empty cells count as padding only if every row has them. Otherwise a cell was split.
    for place, cells in _cells(lines, header):
        length = length or len(cells)
        if len(cells) != length or length < width or "".join(cells[width:]).strip():
            first = f" (the first has {length})" if length not in (width, len(cells)) else ""
            raise DataError(
                f"{place}: the header names {width} columns, and this row has {len(cells)}{first}. "
                f"{header.advice} Remove any line that is not a row."
            )
        if header.names[width - 1] in cells[width - 1] and _names(cells[:width]) == header.names[:width]:
            raise DataError(f"{place}: the header is there again. Remove it, or list the joined files one by one.")
        yield place, {key: cell for key, cell in zip(keys, cells, strict=False) if cell}


def _cells(lines: "_Lines", header: _Header) -> Iterator[tuple[str, list[str]]]:
    lines.start_row()
    try:
        for cells in csv.reader(lines, delimiter=header.separator, skipinitialspace=header.is_spaced, strict=True):
            if any(map(str.strip, cells)):
                yield lines.place, cells
            lines.start_row()
    except csv.Error as error:
        raise DataError(f"{lines.place}: a quote is unclosed or out of place ({error}). {header.advice}") from None


class _Lines:
    """An iterator over a file's lines that tracks where the current row began, and limits the row's size."""

    def __init__(self, name: str, file: TextIO) -> None:
        self._name, self._file, self.count = name, file, 0
        self.start_row()

    def start_row(self) -> None:
        self.place, self._room = f"{self._name}, line {self.count + 1}", limits.MAX_ROW_SIZE

    def __iter__(self) -> Iterator[str]:
        while line := self._file.readline(self._room + 1):
            self.count += 1
            self._room -= len(line)
            if self._room < 0:
                raise DataError(f"{self.place}: {limits.TOO_LARGE}")
            check_decoded(line, self._name, self.count)
            yield line


def _find_header(name: str, lines: _Lines, columns: Sequence[str], usual_separator: str) -> _Header:
    above, widest = list[str](), _Header(1, usual_separator, False, [])
    for line in islice((line for line in lines if line.strip(' \n"' + "".join(_SEPARATORS))), _HEADER_LINES):
        readings = list(_readings(line, lines.count, [usual_separator, *_SEPARATORS]))
        fitting = [each for each in readings if {*map(_folded, columns)} & {*map(_folded, each.names)}]
        if fitting:
            header = max(fitting, key=lambda each: len(each.names))
            if above:
                logger.info(
                    f"{name}: the header is line {header.line}, and what is above it is skipped: {above[0]!r:.60}"
                )
            return header
        above.append(line.strip())
        widest = max([widest, *readings], key=lambda each: len(each.names))
    if not above:
        raise DataError(f"{name} has no rows.")
    raise DataError(
        f"{name}, line {widest.line}: no header names the column {' or '.join(map(repr, columns))} (data.prompt_key). "
        f"This line has: {', '.join(widest.names):.200}.{did_you_mean(columns[0], widest.names)}"
    )


def _readings(line: str, number: int, separators: Iterable[str]) -> Iterator[_Header]:
    for separator in separators:
        (cells,) = csv.reader([line], delimiter=separator, skipinitialspace=True)
        yield _Header(number, separator, line.count(f"{separator} ") >= len(cells) - 1 > 0, _names(cells))


def _keys(name: str, header: _Header, columns: Sequence[str]) -> list[str]:
    """Return each column's key, matching loosely so that a spreadsheet's "Data Source" becomes data_source."""
    width = max(number for number, each in enumerate(header.names, 1) if each)
    meant = {_folded(column): column for column in columns if column not in header.names}
    keys = [
        each if each in columns else meant.get(_folded(each)) or _dotted_key(each) or f"column {n}"
        for n, each in enumerate(header.names[:width], 1)
    ]
    if twice := [key for key, times in Counter(keys).items() if times > 1]:
        raise DataError(f"{name}, line {header.line}: the header has two columns called {twice[0]!r}.")
    return keys


def _dotted_key(name: str) -> str:
    """Normalise the parts of a dotted name that hpo reads. The user's own keys keep their capitals."""
    column, dot, key = (part.strip() for part in name.partition("."))
    if not dot or _folded(column) not in _OBJECTS:
        return name
    is_truth = (_folded(column), _folded(key)) == ("reward_model", "ground_truth")
    return f"{_folded(column)}.{_folded(key) if is_truth else key}"


def _folded(name: str) -> str:
    return "_".join(name.casefold().split())


def _names(cells: list[str]) -> list[str]:
    return [cell.lstrip("\ufeff").strip() for cell in cells]
