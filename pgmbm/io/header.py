"""Telling titles, the header and data apart, in the first rows of a text file or a sheet."""

import itertools
import math
import re
from collections import Counter
from typing import NamedTuple

from pgmbm.io.read_options import ReadOptions, setting
from pgmbm.io.spelling import MISSING_NUMBER, is_value, parse_number
from pgmbm.io.text import Record
from pgmbm.ir.errors import FileError, warn

HEAD_ROWS = 200
_MAX_TITLES = 30
_COLUMNS_JUDGED = 60
#: Log-odds, from which a row is taken for a header on its own evidence.
_SURE = 3.0


class Start(NamedTuple):
    """The first row of the table proper, and what it is."""

    row: Record
    is_header: bool
    #: R leaves out the heading of the row names, and so the header is one cell short.
    lacks_corner: bool = False


def find_start(path: object, head: list[Record], options: ReadOptions, spaced: bool) -> Start:
    """`head` holds the first rows that are not blank, stripped. `spaced`: spaces part cells."""
    if not head:
        raise FileError(f"{path} is empty" + (" below skip_rows" if options.skip_rows else ""))
    width = Counter(len(row.cells) for row in reversed(head)).most_common(1)[0][0]
    at = 0
    if options.skip_rows is None:
        while at < min(len(head) - 1, _MAX_TITLES) and _is_title(head[at:], width, spaced):
            at += 1
    row, below = head[at], head[at + 1 :]
    if options.header is not False and _lacks_corner(row, below, width):
        return Start(row, True, True)
    if options.header is not None:
        return Start(row, options.header)
    is_header = _is_header(path, row, below)
    if is_header and len(below) > 1 and len(words := _words_above_numbers(below[0], below[1:])):
        filled = [cell for cell in below[0].cells if cell]
        if len(words) > 1 and not any(map(is_value, filled)):
            raise FileError(
                f"{path}, line {below[0].line}, column {row.cells[words[0] % len(row.cells)]!r}: "
                f"{below[0].cells[words[0]][:40]!r} looks like a second header; remove it, or "
                f"{setting('skip_rows')} if it is the real one, or pass --header if it is data"
            )
    return Start(row, is_header)


def _is_title(rows: list[Record], width: int, spaced: bool) -> bool:
    row, following, below = rows[0], rows[1], rows[1:]
    filled = [cell for cell in row.cells if cell]
    if is_value(filled[0]) or _lacks_corner(row, below, width):
        return False
    table = [other for other in below if len(other.cells) == width]
    used = sum(map(any, zip(*(other.cells for other in table), strict=True)))
    header_follows = _odds(following, rows[2:]) > _SURE
    if len(row.cells) < used or any(row.cells[width:]):
        stands_apart = following.line > row.line + 1
        is_comment = filled[0].startswith("#")
        is_short = 2 * len(filled) <= used or len(following.cells) != width
        return header_follows or (
            (spaced or stands_apart or is_short or is_comment) and _odds(row, below) >= 0
        )
    is_corner = row.cells[0] == "" and len(filled) == used - 1
    if 2 * len(filled) <= used and not is_corner:
        return header_follows or _odds(row, below) > 1 or _is_sparse_word(following, used, rows)
    is_apart = following.line > row.line + 1 or filled[0].startswith("# ")
    return header_follows and (is_apart or len(filled) < sum(map(bool, following.cells)) - 1)


def _is_sparse_word(row: Record, used: int, rows: list[Record]) -> bool:
    """Whether this row is one more title, above a header."""
    is_sparse = 2 * sum(map(bool, row.cells)) <= used
    later = range(2, min(len(rows) - 1, 8))
    return is_sparse and any(_odds(rows[i], rows[i + 1 :]) > 2 * _SURE for i in later)


def _lacks_corner(row: Record, below: list[Record], width: int) -> bool:
    if len(row.cells) != width - 1 or not below or any(map(is_value, row.cells)):
        return False
    names = [other.cells[0] for other in below]
    is_counted = names == [str(i + 1) for i in range(len(names))] and len(names) > 1
    is_named = len(set(names)) == len(names) > 2 and not any(map(is_value, names))
    shifted = Record(row.line, ["", *row.cells])
    is_filled = any(other.cells[-1] for other in below)
    is_only = _odds(below[0], below[1:]) < 0
    return is_filled and is_only and (is_counted or (is_named and _odds(shifted, below) > _SURE))


def _is_header(path: object, row: Record, below: list[Record]) -> bool:
    filled = [cell for cell in row.cells if cell]
    words = _words_above_numbers(row, below)
    if _numbers_its_columns(row, below, bool(words)):
        if not words and row.cells[0]:
            shown = ", ".join(filled[:3])
            warn(
                f"{path}, line {row.line}: read {shown}, ... as the header, not as data; "
                f"{setting('header')} to settle it"
            )
        return True
    odds = _odds(row, below)
    if odds > _SURE or (odds > -1 and not any(map(is_value, filled)) and _differ(filled)):
        return True
    if words and _differ(filled) and 2 * len(words) >= len(filled):
        return True
    if words:
        raise FileError(
            f"{path}, line {row.line}, column {words[0] + 1}: {row.cells[words[0]][:40]!r} stands "
            f"above numbers, but the rest of the line looks like data; {setting('header')}"
        )
    return False


def _differ(cells: list[str]) -> bool:
    return len(set(cells)) == len(cells)


def _below(column: int, below: list[Record]) -> list[str]:
    cells = (row.cells[column].lower() for row in below if column < len(row.cells))
    return [cell for cell in cells if cell not in MISSING_NUMBER]


def _is_numeric(counts: Counter[str]) -> bool:
    return sum(count for cell, count in counts.items() if is_value(cell)) > 0.8 * counts.total()


def _words_above_numbers(row: Record, below: list[Record]) -> list[int]:
    found = []
    for column, cell in enumerate(row.cells[:_COLUMNS_JUDGED]):
        if not is_value(cell):
            counts = Counter(_below(column, below))
            if cell.lower() not in counts and _is_numeric(counts):
                found.append(column)
    return found


def _odds(row: Record, below: list[Record]) -> float:
    """Log-odds that the row names its columns, and is not one more like those below it."""
    total = 0.0
    for column, cell in enumerate(row.cells[:_COLUMNS_JUDGED]):
        if cell.lower() in MISSING_NUMBER:
            continue
        counts = Counter(_below(column, below))
        if is_value(cell) or cell.lower() in counts:
            total -= 3.0
        elif cell.startswith("'") or _is_numeric(counts):
            total += 4.0
        elif counts:
            # Good and Turing: data would bring a new word as often as the others stand alone.
            # An identifier or a date is new too, but has the shape of the others.
            shapes = Counter(map(_shape, counts.elements()))
            judged = counts if _shape(cell.lower()) in shapes else shapes
            alone = sum(count == 1 for count in judged.values())
            total -= math.log((alone + 0.5) / (counts.total() + 0.5))
    return total


def _shape(cell: str) -> bool:
    return re.search(r"\d", cell) is not None


def _numbers_its_columns(row: Record, below: list[Record], has_words: bool) -> bool:
    """Whether the row counts upwards like no other: years, or pandas' default header."""
    numbered = {i: parse_number(cell, ".") for i, cell in enumerate(row.cells)}
    numbers = {i: value for i, value in numbered.items() if value is not None}
    steps = {b - a for a, b in itertools.pairwise(numbers.values())}
    if not steps or not all(step > 0 for step in steps):
        return False
    if has_words:
        return steps == {1} or len(numbers) > 4
    if steps != {1} or len(numbers) < 3 or not below:
        return False
    if row.cells[0] == "" and below[0].cells[0] == "0":
        return True
    column, value = numbers.popitem()
    others = [parse_number(cell, ".") for cell in _below(column, below)]
    if len(below) < 2 or not others or value in others:
        return len(numbers) > 7 and sorted(below[0].cells) != sorted(row.cells) and len(below) > 1
    return (
        len(numbers) > 4
        or value > 100
        or all(v in (0, 1, -1) for v in others)
        or any(other is None or other % 1 for other in others)
    )
