"""Telling titles, the header and data apart, in the first rows of a text file or a sheet.

All rests on `_odds`, which says how unlike the rows below it a row is. A *value* is a cell that
could stand in a column of numbers, and a *word* is any other.
"""

import itertools
import math
import re
from collections import Counter
from collections.abc import Container
from typing import NamedTuple

from pgmbm.io.records import Record
from pgmbm.io.spelling import MISSING_NUMBER, is_number, is_value, parse_number
from pgmbm.ir.errors import FileError, warn
from pgmbm.tables.read_options import ReadOptions, setting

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


def find_start(
    path: object, head: list[Record], options: ReadOptions, spaced: bool, prose: Container[int] = ()
) -> Start:
    """`head` holds the first rows that are not blank, stripped. `spaced`: spaces part cells.

    `prose` holds the lines on which a space follows each delimiter, as it does in a sentence.
    """
    if not head:
        raise FileError(f"{path} is empty" + (" below skip_rows" if options.skip_rows else ""))
    width = Counter(len(row.cells) for row in reversed(head)).most_common(1)[0][0]
    rows = head
    if na := {word.lower() for word in options.na or () if word}:
        rows = [Record(n, ["NA" if c.lower() in na else c for c in cells]) for n, cells in head]
    at = 0
    if options.skip_rows is None:
        at = _below_notes(rows, width)
        while at < min(len(rows) - 1, _MAX_TITLES) and (
            _is_title(rows[at:], width, spaced) or _is_wide_title(rows[at:], prose)
        ):
            at += 1
    row, below = rows[at], rows[at + 1 :]
    if options.header is not False and _lacks_corner(row, below, width):
        return Start(head[at], True, True)
    if options.header is not None or _is_marked(row):
        return Start(head[at], options.header is not False)
    is_header = _is_header(path, row, below)
    _check_single(path, row, below, _SURE if is_header else 2 * _SURE)
    if is_header and options.skip_rows is None and not _words_above_numbers(row, below):
        _warn_of_later_header(path, rows[at:])
    # One column of names such as "Li, Bo" looks like two columns under a title.
    if at and not is_header and row.line in prose and not any(map(is_value, row.cells)):
        warn(
            f"{path}, line {rows[at - 1].line}: passed over {rows[at - 1].cells[0][:40]!r} as a "
            f"title, and found no header; if it is one, {setting('delimiter')} or "
            f"{setting('skip_rows')}"
        )
    return Start(head[at], is_header)


def _below_notes(rows: list[Record], width: int) -> int:
    """Where a header stands below a few rows of notes and a blank line, or else 0."""
    for at in range(1, min(len(rows) - 2, _MAX_TITLES)):
        row, below = rows[at], rows[at + 1 :]
        is_apart = row.line > rows[at - 1].line + 1 and below[0].line == row.line + 1
        is_full = len(row.cells) == width and sum(map(bool, row.cells)) > 1 and at < len(below)
        if not (is_apart and is_full and _could_name(row, below) and _odds(row, below) > _SURE):
            continue
        # A row of data may be as unlike the rest, but it follows the header or rows like them.
        known = {pair for other in rows[at:] for pair in enumerate(other.cells)}
        above = (pair for other in rows[:at] for pair in enumerate(other.cells))
        are_notes = not any(pair in known and not is_value(pair[1]) for pair in above)
        if are_notes and (at > 1 or _odds(rows[0], below) < _SURE):
            return at
    return 0


def _warn_of_later_header(path: object, rows: list[Record]) -> None:
    """Few rows of words cannot prove that what stands above a blank line is only notes."""
    heights = [1 + "".join(row.cells).count("\n") for row in rows]
    apart = [i for i in range(1, len(rows)) if rows[i].line - rows[i - 1].line > heights[i]]
    if len(apart) == 1 and (at := apart[0]) < 3:
        row, below = rows[at], rows[at + 1 :]
        if _could_name(row, below) and _odds(row, below) > 0:
            warn(
                f"{path}, line {row.line}: read {', '.join(row.cells[:3])[:60]!r} as data; if it "
                f"is the header, {setting('skip_rows')}, or else {setting('header')}"
            )


def _check_single(path: object, header: Record, below: list[Record], sure: float) -> None:
    """Refuse a row of units or a second header, which would turn numbers into words."""
    if len(below) < 2 or len(below[0].cells) != len(header.cells):
        return
    (line, cells), rest = below[0], below[1:]
    words = _words_above_numbers(below[0], rest)
    odds = _odds(below[0], rest)
    if words and not any(map(is_number, cells)) and odds > sure:
        raise FileError(
            f"{path}, line {line}, column {header.cells[words[0]]!r}: {cells[words[0]][:40]!r} "
            f"looks like a unit or a second header; remove the line, or {setting('skip_rows')} "
            f"if it is the real header, or {setting('header')} if it is data"
        )
    # Among words it may be a row of rare labels, though hardly in every column at once.
    each = [_odds(Record(line, [""] * i + [cell]), rest) for i, cell in enumerate(cells[:5])]
    is_phrase = " " in header.cells[0] and " " not in "".join(cells) and len(cells) > 1
    is_unlike = odds > 2 * _SURE - 2 * is_phrase or (len(each) > 1 and min(each) > 2)
    if not words and is_unlike and _could_name(below[0], rest):
        raise FileError(
            f"{path}, line {line}: {', '.join(cells[:3])[:60]!r} looks like a header, under a "
            f"title; {setting('skip_rows')} if it is one, or else {setting('header')}"
        )


def _is_marked(row: Record) -> bool:
    """Whether each cell starts with an apostrophe, as in a header that would pass for data."""
    return all(cell.startswith("'") for cell in row.cells)


def _is_title(rows: list[Record], width: int, spaced: bool) -> bool:
    """Whether the first of `rows` is a title that leaves some columns empty, or stands apart."""
    row, following, below = rows[0], rows[1], rows[1:]
    filled = [cell for cell in row.cells if cell]
    if is_value(filled[0]) or _is_marked(row) or _lacks_corner(row, below, width):
        return False
    # A title is short, sparse or set apart, and a header follows it or it is unlike the data.
    table = [other.cells for other in below if len(other.cells) == width]
    used = sum(map(any, zip(*table, strict=True)))
    stands_apart, is_comment = following.line > row.line + 1, filled[0].startswith("# ")
    is_sparse = 2 * len(filled) <= used and not (row.cells[0] == "" and len(filled) == used - 1)
    fits = len(row.cells) >= used and not any(row.cells[width:])
    if fits and not is_sparse:
        is_less = len(filled) < sum(map(bool, following.cells)) - 1
        return (stands_apart or is_comment or is_less) and _odds(following, rows[2:]) > _SURE - 1
    full = (
        i
        for i, (_, cells) in enumerate(below)
        if len(cells) >= used and 2 * sum(map(bool, cells)) > used
    )
    if (at := next(full, None)) is not None:
        header, body = below[at], below[at + 1 :]
        if _odds(header, body) > (-1 if _could_name(header, body) else _SURE):
            return True
    if fits:
        return _odds(row, below) > 1
    is_unlike = len(following.cells) != width or is_sparse
    return is_comment or ((spaced or stands_apart or is_unlike) and _odds(row, below) >= 0)


def _is_wide_title(rows: list[Record], prose: Container[int]) -> bool:
    """Whether a row that fills every column is no list of names, and the next row surely is."""
    row, following, rest = rows[0], rows[1], rows[2:]
    opens_like_data = _odds(Record(row.line, row.cells[:1]), rest) < 1
    if len(row.cells) != len(following.cells) or opens_like_data:
        return False
    if _is_marked(row) or _numbers_its_columns(row, rest, has_words=True):
        return False
    is_sentence = row.line in prose and following.line not in prose
    is_no_header = is_sentence or any(map(is_number, row.cells)) or not _differ(row.cells)
    return is_no_header and _could_name(following, rest) and _odds(following, rest) > _SURE


def _lacks_corner(row: Record, below: list[Record], width: int) -> bool:
    """Whether the row is a header as R writes it, with no heading over the row names."""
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
    """Warns if the call is close, and refuses a row that is half header and half data."""
    filled = [cell for cell in row.cells if cell.lower() not in MISSING_NUMBER]
    # Files that were joined repeat their header.
    others = [other for other in below if other.cells != row.cells]
    if words := _words_above_numbers(row, others):
        below = others
    if _numbers_its_columns(row, below, bool(words)):
        if all(map(is_number, row.cells)):
            shown = ", ".join(filled[:3])
            warn(
                f"{path}, line {row.line}: read {shown}, ... as the header, not as data; "
                f"{setting('header')} to settle it"
            )
        return True
    odds = _odds(row, below)
    if odds > _SURE:
        return True
    if odds > -1 and _could_name(row, below):
        if odds < 1 and len(below) >= 10:
            warn(
                f"{path}, line {row.line}: read {', '.join(filled[:3])[:60]!r} as the header, "
                f"though it looks much like the data; {setting('header')} to settle it"
            )
        return True
    if words and _differ(filled) and 2 * len(words) >= len(filled):
        return True
    if words:
        raise FileError(
            f"{path}, line {row.line}, column {words[0] + 1}: {row.cells[words[0]][:40]!r} stands "
            f"above numbers, but the rest of the line looks like data; {setting('header')}"
        )
    return False


def _could_name(row: Record, below: list[Record]) -> bool:
    """Whether the row has a different word above each column but an unnamed first."""
    filled = [cell for cell in row.cells if cell]
    has_gap = any(
        _below(i, below) for i, cell in enumerate(row.cells[:_COLUMNS_JUDGED]) if i and not cell
    )
    return _differ(filled) and not has_gap and not any(map(is_value, filled))


def _differ(cells: list[str]) -> bool:
    return len(set(cells)) == len(cells)


def _below(column: int, below: list[Record]) -> list[str]:
    cells = (row.cells[column].lower() for row in below if column < len(row.cells))
    return [cell for cell in cells if cell not in MISSING_NUMBER]


def _is_numeric(counts: Counter[str]) -> bool:
    return sum(count for cell, count in counts.items() if is_value(cell)) > 0.8 * counts.total()


def _words_above_numbers(row: Record, below: list[Record]) -> list[int]:
    """The columns in which this row has a new word, and those below have numbers."""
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
        if is_value(cell):
            total -= 3.0
        elif cell.lower() in counts:
            total -= 3.0 * any(cell in other.cells[column : column + 1] for other in below)
        elif cell.startswith("'") or _is_numeric(counts):
            total += 4.0
        elif counts:
            # Good and Turing: data would bring a new word as often as the others stand alone.
            # An identifier or a date is new too, but has digits as the others have.
            shapes = Counter(map(_has_digit, counts.elements()))
            judged = counts if _has_digit(cell) in shapes else shapes
            alone = sum(count == 1 for count in judged.values())
            total -= math.log((alone + 0.5) / (counts.total() + 0.5))
    return total


def _has_digit(cell: str) -> bool:
    return re.search(r"\d", cell) is not None


def _numbers_its_columns(row: Record, below: list[Record], has_words: bool) -> bool:
    """Whether the row counts upwards like no other: years, or pandas' default header."""
    numbered = {i: parse_number(cell, ".") for i, cell in enumerate(row.cells)}
    numbers = {i: value for i, value in numbered.items() if value is not None}
    steps = {b - a for a, b in itertools.pairwise(numbers.values())}
    if not steps or not below or not all(step > 0 for step in steps):
        return False
    if has_words:
        return steps == {1} or len(numbers) > 4
    last = max(numbers)
    others = [parse_number(cell, ".") for cell in _below(last, below)]
    if all(map(_is_year, numbers.values())):
        return len(others) > 1 and not any(map(_is_year, others))
    if steps != {1} or len(numbers) < 3:
        return False
    if row.cells[0] == "" and below[0].cells[0] == "0":
        return True
    if len(others) < 2:
        return False
    if numbers[last] in others:  # a long run is no accident, unless each row is a ranking
        return len(numbers) > 8 and sorted(below[0].cells) != sorted(row.cells)
    is_unlike = set(others) <= {-1, 0, 1} or any(other is None or other % 1 for other in others)
    return is_unlike or len(numbers) > 5


def _is_year(value: float | None) -> bool:
    return value is not None and 1800 <= value <= 2100 and value % 1 == 0
