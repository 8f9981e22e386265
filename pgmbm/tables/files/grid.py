"""From the rows below a header to a table's columns, less totals, notes and rules."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pgmbm.io import spelling
from pgmbm.io.records import Record
from pgmbm.io.spelling import MISSING_NUMBER, as_text, is_value
from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import FileError, warn
from pgmbm.tables.cells import Cells, Dialect, Sheet, from_arrays
from pgmbm.tables.column import Column, Origin
from pgmbm.tables.read_options import setting

#: What pandas calls its own index column after reading it back.
ROW_NAMES = ("", "Unnamed: 0")

_MOST_AT_END = 40
_SUMMARY = re.compile(
    r"(?i)((grand|sub)[ -]?)?(totals?|sum|summe|gesamt|average|avg|mean|median):?"
)
_STATISTIC = re.compile(r"(?i)(total|average|avg|mean|median|min(imum)?|max(imum)?|count|all)\b.*")
_NOTE = re.compile(
    r"(?i)(sources?|notes?|quelle)\s*:.*|\D+:|[*†©]+ ?\w+ .*|\(\d+ rows?\b.*\)", re.S
)
_AMOUNT = re.compile(r"[$€£¥]? ?[-+]?[\d.,' ]+ ?[$€£¥%]?")
_DASHES = re.compile(r"[-=_\u2013\u2014]+")


def column_name(heading: str, is_first: bool = False) -> str:
    name = heading.strip()
    if is_first and re.match(r"# (?!of )", name):  # numpy.savetxt
        name = name[2:].strip()
    return spelling.unprotect(name)


def to_cells(
    file: Any,
    header: Record | None,
    grid: Array,
    lines: Sequence[int],
    keep_blank: bool,
    dialect: Dialect | None = None,
) -> Cells:
    """`grid` holds the (rows, columns) objects that the reader `file` found below the header.

    Empty columns without a heading are left out, and so are rows that are no data.
    """
    if not len(grid):
        raise FileError(f"{file.path} has no rows below its header")
    arrays = list(grid.T)
    used = list(range(len(arrays)))
    names, row_names = None, None
    if header is None:
        while len(used) > 1 and not keep_blank and _is_empty(arrays[used[-1]]):
            used.pop()
        while len(used) > 1 and dialect is None and _is_empty(arrays[used[0]]):
            used.pop(0)
    else:
        found = [column_name(heading, i == 0) for i, heading in enumerate(header.cells)]
        used = [i for i in used if found[i] or not _is_empty(arrays[i])]
        if len(used) > 1 and found[used[0]] in ROW_NAMES:
            row_names = (header.cells[used[0]], arrays[used.pop(0)])
        names = [found[i] or f"column {i + 1}" for i in used]
    origin, arrays = Origin(str(file.path), np.array(lines)), [arrays[i] for i in used]
    more = {"row_names": row_names, "dialect": dialect, "is_text": dialect is not None}
    cells, aside = from_arrays(names, arrays, file.options, origin, **more), []
    if rows := rows_aside(cells, file.options.skip_footer):
        aside = [
            (row - i, [array[row] for array in cells.with_row_names().arrays])
            for i, row in enumerate(rows)
        ]
        cells = cells.take(np.delete(np.arange(len(cells)), rows))
    sheet = Sheet(file, header and header.line, used, grid.shape[1], cells.arrays, aside)
    return replace(cells, sheet=sheet)


def _is_empty(cells: Array) -> bool:
    return not any(map(spelling.as_text, cells))


def rows_aside(cells: Cells, n_last: int | None) -> list[int]:
    """Their positions, in order. `n_last` is the user's count of them, if there is one."""
    columns, count = list(cells.with_row_names().columns()), len(cells)
    if n_last is not None:
        filled = (row for row in reversed(range(count)) if any(_texts(columns, row)))
        end = min((row for row, _ in zip(filled, range(n_last), strict=False)), default=count)
        if end == 0:
            raise FileError(f"{cells.origin.path} has no rows besides those of skip_footer")
        return list(range(end, count))
    found, end = _within(columns), count
    last = range(count - 1, max(0, count - _MOST_AT_END), -1)
    named = [row for row in last if _STATISTIC.fullmatch(as_text(columns[0].cells[row]))]
    for row in last:
        if any(texts := _texts(columns, row)):
            above = np.delete(np.arange(row), [other for other in (*found, *named) if other < row])
            if not (kind := found.get(row) or _kind(columns, row, texts, above)):
                break
            found[row], end = kind, row
    if found:
        first, more = min(found), f" and {len(found) - 1} more that are no data" * (len(found) > 1)
        warn(
            f"{cells.origin.path}, line {np.asarray(cells.origin.lines)[first]}: left out this row "
            f"of {found[first]}{more}; if that is wrong, {setting('skip_footer')}"
        )
    while 1 < end < count and not any(_texts(columns, end - 1)):
        end -= 1
    return sorted({*found, *range(end, count)})


def _texts(columns: list[Column], row: int) -> list[str]:
    return [as_text(column.cells[row]) for column in columns]


def _within(columns: list[Column]) -> dict[int, str]:
    """Subtotals and rules, which may stand anywhere, and dashes in the place of units."""
    marked, found, start = {0}, {}, 0
    for column in columns[:2]:
        codes = [
            i for i, text in enumerate(column.levels) if re.search("(?i)total|^[-=_]{3}", text)
        ]
        marked.update(np.flatnonzero(np.isin(column.codes, codes)).tolist())
    for row in sorted(marked) if len(columns[0]) > 2 else ():
        given = [(c, text) for c, text in zip(columns, _texts(columns, row), strict=True) if text]
        if all(_DASHES.fullmatch(text) for _, text in given) and len(given) > 1:
            if row or any(text not in column.cells[1:] for column, text in given):
                found[row], start = "dashes", row + 1
        elif row > start and _match(columns, row, np.arange(start, row), [np.sum], 1):
            found[row], start = "totals", row + 1
    return found


def _kind(columns: list[Column], row: int, texts: list[str], above: Array) -> str | None:
    """What one of the last rows holds, unless that is data."""
    given = [(c, text) for c, text in zip(columns, texts, strict=True) if text]
    (column, first), rest = given[0], [text for _, text in given[1:]]
    if column.cells[row] in column.cells[above] or len(above) < 2:
        return None
    words = [text for text in texts if not is_value(text) and not _AMOUNT.fullmatch(text)]
    if _SUMMARY.fullmatch(first) and rest and words == [first]:
        return "totals"
    if words in ([], [first]) and len(columns) > 1:
        is_named = bool(_STATISTIC.fullmatch(first))
        others = [np.mean, np.median, np.min, np.max, np.size] if is_named else []
        if _match(columns, row, above, [np.sum, *others], 1 if is_named else 3):
            return "totals"
    if _NOTE.fullmatch(first):
        return "notes"
    if first not in words or len(columns) == 1 or 2 * len(rest) >= len(columns):
        return None
    if any(is_value(text) or c.cells[row] in c.cells[above] for c, text in given[1:]):
        return None
    # A lone remark differs from the cells above it, or the table's only blank line precedes it.
    earlier = [as_text(cell) for cell in column.cells[above[:200]]]
    is_prose = len(first.split()) > 1 + max(len(text.split()) for text in earlier)
    is_among_numbers = any(earlier) and all(map(is_value, earlier))
    near = [r for r in range(max(0, row - _MOST_AT_END), row + 1) if any(_texts(columns, r))]
    gaps = np.flatnonzero(np.diff(np.asarray(column.origin.lines)[near]) > 1)
    is_apart = 0 < len(gaps) < len(near) / 3 and gaps[0] >= max(1, len(near) - 6)
    is_remark = is_apart and not re.fullmatch(r"\S*\d\S*", first)
    return "notes" if is_remark or (not rest and (is_prose or is_among_numbers)) else None


def _match(
    columns: list[Column], row: int, above: Array, statistics: list[Any], least: int
) -> bool:
    """Whether the row's numbers are one statistic of the rows above, of which `least` count."""
    numbered = False
    for column in columns:
        if (text := as_text(column.cells[row])).lower() in MISSING_NUMBER or not is_value(text):
            continue
        values, own = column.parsed[above], column.parsed[row]
        values = values[np.isfinite(values)]
        if np.count_nonzero(values) < least or (least > 1 and own in values):
            return False
        decimals = len(found[1]) if (found := re.search(r"[.,](\d+)$", text)) else 0
        slack = 0.51 * 10.0**-decimals * (decimals > 0) + 1e-9 * abs(own)
        statistics, numbered = [f for f in statistics if abs(f(values) - own) <= slack], True
        if not statistics:
            return False
    return numbered
