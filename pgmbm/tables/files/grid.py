"""From the rows below a header to a table's columns, less totals, notes and rules."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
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
_TOTAL = r"((grand|sub)[ -]?)?(totals?|totaal|totale|sum|summe|gesamt)"
#: A label that makes its row a summary, whatever the numbers are.
_SUMMARY = re.compile(rf"(?i)({_TOTAL}|average|avg|mean|median):?")
#: A label that starts so may be data, as Max is, unless the numbers are these statistics.
_STATISTICS: dict[str, list[Callable[[Array], Any]]] = {
    rf"{_TOTAL}|all|overall": [np.sum, np.mean, np.size],
    r"average|avg|mean": [np.mean],
    r"median": [np.median],
    r"min(imum)?": [np.min],
    r"max(imum)?": [np.max],
    r"count|n": [np.size],
    r"sd|std|st\.? ?dev|standard deviation": [np.std, lambda x: np.std(x, ddof=len(x) > 1)],
}
_RULES = ("---", "===", "___")
_NOTE = re.compile(r"(?is)(sources?|notes?|quelle)\s*:.*|\D+:|[*†©]+ ?\w+ .*|\(\d+ rows?\b.*\)|```")
_AMOUNT = re.compile(r"[$€£¥]? ?[-+]?[\d.,' ]+ ?[$€£¥%]?|=\w+\(.*")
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
    # One row of statistics does not count towards the next. A label that recurs is data.
    labels = {row: next(filter(None, _texts(columns, row)), "") for row in last}
    uses = Counter(labels.values())
    named = [row for row in last if uses[labels[row]] == 1 and _statistics(labels[row])]
    for row in filter(labels.get, last):
        above = np.delete(np.arange(row), [other for other in (*found, *named) if other < row])
        if not (kind := found.get(row) or _kind(columns, row, above)):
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


def _statistics(label: str) -> list[Callable[[Array], Any]]:
    return next((fs for name, fs in _STATISTICS.items() if re.match(rf"(?i)({name})\b", label)), [])


def _within(columns: list[Column]) -> dict[int, str]:
    """Subtotals and rules, which may stand anywhere, and dashes in the place of units."""
    if len(columns[0]) < 3:
        return {}
    marked, found, start = {0: ""}, {}, 0
    for cells in (column.cells.tolist() for column in columns[:2]):
        texts = (cell for cell in set(cells) if isinstance(cell, str))
        if words := {t for t in texts if "total" in t.lower() or t.lstrip().startswith(_RULES)}:
            marked |= {row: cell for row, cell in enumerate(cells) if cell in words}
    # A label such as "Total loss" sums the rows above it now and then, but misses more often.
    lead = Counter[str]()
    for row, label in sorted(marked.items()):
        given = [(c, text) for c, text in zip(columns, _texts(columns, row), strict=True) if text]
        if all(_DASHES.fullmatch(text) for _, text in given) and len(given) > 1:
            if row or any(text not in column.cells[1:] for column, text in given):
                found[row], start = "dashes", row + 1
        elif row > start and lead[label] > -3:
            group = re.sub(rf"(?i){_TOTAL}", "", label).strip(" :-")  # as North in "North Total"
            is_plain = not group or group in _texts(columns, row - 1)
            is_sum = _match(columns, row, np.arange(start, row), [np.sum], 1 if is_plain else 2)
            lead[label] += 1 if is_sum else -1
            if is_sum:
                found[row], start = "totals", row + 1
    return {row: kind for row, kind in found.items() if kind == "dashes" or lead[marked[row]] > 0}


def _kind(columns: list[Column], row: int, above: Array) -> str | None:
    """What one of the last rows holds, unless that is data."""
    given = [(c, text) for c, text in zip(columns, _texts(columns, row), strict=True) if text]
    (column, first), rest = given[0], [text for _, text in given[1:]]
    if column.cells[row] in column.cells[above] or len(above) < 2:
        return None
    words = [text for _, text in given if not is_value(text) and not _AMOUNT.fullmatch(text)]
    if _SUMMARY.fullmatch(first) and rest and words == [first]:
        return "totals"
    if words in ([], [first]) and len(columns) > 1:
        named = _statistics(first)
        # With no label to say so, it takes a sum of several rows. Means may stand beside it.
        if _match(columns, row, above, named or [np.sum, np.mean], 1 if named else 3):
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
    is_remark = _stands_apart(columns, row) and not re.fullmatch(r"\S*\d\S*", first)
    return "notes" if is_remark or (not rest and (is_prose or is_among_numbers)) else None


def _stands_apart(columns: list[Column], row: int) -> bool:
    """Whether a blank line comes shortly before the row, and none among the rows above that."""
    texts = {r: "".join(_texts(columns, r)) for r in range(max(0, row - _MOST_AT_END), row + 1)}
    near = [r for r in texts if texts[r]]
    heights = [1 + texts[r].count("\n") for r in near[1:]]  # a quoted cell may span lines
    gaps = np.flatnonzero(np.diff(np.asarray(columns[0].origin.lines)[near]) > heights)
    return 0 < len(gaps) < len(near) / 3 and gaps[0] >= max(3, len(near) - 6)


def _match(
    columns: list[Column],
    row: int,
    above: Array,
    statistics: list[Callable[[Array], Any]],
    least: int,
) -> bool:
    """Whether each of the row's numbers is one of these statistics of the rows above.

    If `least` is over 1, the row has no telling label. Then a column needs so many numbers that
    are not 0, and one cell must be the first statistic and differ from all that it was made of.
    """
    is_shown = False
    for column in columns:
        if (text := as_text(column.cells[row])).lower() in MISSING_NUMBER or not is_value(text):
            continue
        values, own = column.parsed[above], column.parsed[row]
        values = values[np.isfinite(values)]
        if np.count_nonzero(values) < least:
            return False
        decimals = len(found[1]) if (found := re.search(r"[.,](\d+)$", text)) else 0
        slack = 0.51 * 10.0**-decimals * (decimals > 0) + 1e-9 * abs(own)
        hits = [abs(statistic(values) - own) <= slack for statistic in statistics]
        if not any(hits):
            return False
        is_shown |= least == 1 or (hits[0] and own not in values)
    return is_shown
