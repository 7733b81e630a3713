"""CSV and TSV as people save them: any common separator, a title above the header, blank and ragged rows."""

import csv
import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from logitrt.api.bulk.rows import Columns, Row

_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\x1f"  # for a single column, whose commas are text
_LONGEST_FIELD = 2**24


class Header(NamedTuple):
    line: int  # counted from 0
    delimiter: str
    names: list[str]


def split(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter), [])
    except csv.Error:
        return []


def find_header(lines: Sequence[str], columns: Columns) -> Header | None:
    """The first line that names a column to score. If that is all it holds, it may be a title for a fuller header."""
    found = []
    for number, line in enumerate(lines):
        cells = {delimiter: split(line, delimiter) for delimiter in (_NO_DELIMITER, *_DELIMITERS)}
        best = max(cells, key=lambda delimiter: (columns.recognised(cells[delimiter]), -(delimiter == _NO_DELIMITER)))
        if columns.recognised(cells[best]):
            found.append(Header(number, best if len(cells[best]) > 1 else _NO_DELIMITER, cells[best]))
            if sum(map(bool, cells[best])) > 1:
                break
    if len(found) > 1 and sum(map(bool, found[-1].names)) > 1 and is_regular(lines, found[-1]):
        between = lines[found[0].line + 1 : found[-1].line]
        if not any(line.strip(_DELIMITERS + " \r\n") for line in between):
            return found[-1]
    return found[0] if found else None


def is_regular(lines: Sequence[str], header: Header) -> bool:
    """Whether the rows that follow have the header's width."""
    try:
        rows = csv.reader(lines[header.line + 1 :], delimiter=header.delimiter)
        return all(len(row) == len(header.names) for row in itertools.islice(filter(None, rows), 3))
    except csv.Error:
        return False


def widest_row(lines: Sequence[str]) -> list[str]:
    """A guess at the header, for the message when none was recognised."""
    return max((split(line, delimiter) for line in lines[:5] for delimiter in _DELIMITERS), key=len, default=[])


def column_names(header: Header, columns: Columns) -> list[str]:
    """Distinct names for the header's cells."""
    columns.check(header.names)
    if header.delimiter != "\t" and header.names[1:] and all(name.startswith(" ") for name in header.names[1:]):
        raise ValueError(
            f"the header on line {header.line + 1} has a space after each {header.delimiter!r}, so it is unclear "
            'whether such spaces are part of the text (" Paris" is not "Paris"); save the file without them'
        )
    names: list[str] = []
    for number, name in enumerate(header.names, 1):
        names.append(name if name and name not in names else f"{name or 'column'}_{number}")
    return names


def read_rows(lines: Iterator[str], header: Header, names: list[str]) -> Iterator[Row]:
    """`lines` are those after the header. A broken quote costs its own line; the lines that it swallowed are reread."""
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_FIELD))
    again: deque[str] = deque()
    taken: list[str] = []

    def next_line() -> str:
        taken.append(again.popleft() if again else next(lines))
        return taken[-1]

    def new_reader() -> Iterator[list[str]]:
        return csv.reader(iter(next_line, None), delimiter=header.delimiter, strict=True)

    reader, number = new_reader(), header.line + 2
    while True:
        error = None
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as reason:
            again.extendleft(reversed(taken[1:]))
            del taken[1:]
            reader, cells = new_reader(), taken[0].rstrip("\r\n").split(header.delimiter)
            # Tab-separated and one-column files are often written with no quoting, and then a quote is just text.
            if header.delimiter not in ("\t", _NO_DELIMITER) or len(cells) != len(names):
                error = f"line {number} has a stray quote ({reason})"
        if any(cells[len(names) :]):
            error = error or f"line {number} has {len(cells)} cells for {len(names)} columns; is some text unquoted?"
            cells[len(names) - 1 :] = [header.delimiter.join(cells[len(names) - 1 :])]
        if any(cell.strip() for cell in cells):
            yield Row(dict(zip(names, itertools.chain(cells, itertools.repeat("")), strict=False)), error)
        number += len(taken)
        taken.clear()


def is_plausible(lines: Sequence[str], header: Header, columns: Columns, *, lone_column: bool) -> bool:
    """With no file name to go by, whether this is a table's header and not a line of prose that mentions a column."""
    comes_first = not "".join(lines[: header.line]).strip()
    if len(header.names) == 1:
        return lone_column and comes_first
    reads_as_prose = any(name.startswith(" ") for name in header.names) and columns.recognised(header.names) < 2
    return not reads_as_prose and (comes_first or is_regular(lines, header))
