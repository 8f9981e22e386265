"""From the rows of a text file or a sheet to a table's columns."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pgmbm.io import spelling
from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import FileError, warn
from pgmbm.tables.cells import Cells, Dialect, from_arrays
from pgmbm.tables.column import Origin
from pgmbm.tables.read_options import ReadOptions

#: What pandas calls its own index column after reading it back.
ROW_NAMES = ("", "Unnamed: 0")
_TOTAL = re.compile(r"(?i)((grand )?totals?|sum|summe|gesamt):?")


def column_name(heading: str, is_first: bool = False) -> str:
    name = heading.strip()
    if is_first and re.match(r"# (?!of )", name):  # numpy.savetxt
        name = name[2:].strip()
    return spelling.unprotect(name)


def to_cells(
    path: object,
    headings: Sequence[str] | None,
    grid: Array,
    lines: Sequence[int],
    options: ReadOptions,
    keep_blank: bool,
    dialect: Dialect | None = None,
) -> Cells:
    """`grid` holds (rows, columns) objects. Empty columns without a heading are left out."""
    if not len(grid):
        raise FileError(f"{path} has no rows below its header")
    if not keep_blank and _ends_with_totals(grid):
        warn(f"{path}, line {lines[-1]}: left out this row of totals")
        grid, lines = grid[:-1], lines[:-1]
    arrays = list(grid.T)
    used = list(range(len(arrays)))
    names, row_names = None, None
    if headings is None:
        while len(used) > 1 and not keep_blank and _is_empty(arrays[used[-1]]):
            used.pop()
        while len(used) > 1 and dialect is None and _is_empty(arrays[used[0]]):
            used.pop(0)
    else:
        found = [column_name(heading, i == 0) for i, heading in enumerate(headings)]
        used = [i for i in used if found[i] or not _is_empty(arrays[i])]
        if len(used) > 1 and found[used[0]] in ROW_NAMES:
            row_names = (headings[used[0]], arrays[used.pop(0)])
        names = [found[i] or f"column {i + 1}" for i in used]
        if dialect is not None:
            written = {name: headings[i] for name, i in zip(names, used, strict=True)}
            dialect = replace(dialect, headings=written)
    return from_arrays(
        names,
        [arrays[i] for i in used],
        options,
        Origin(str(path), np.array(lines)),
        row_names=row_names,
        dialect=dialect,
        is_text=dialect is not None,
    )


def _ends_with_totals(grid: Array) -> bool:
    """Whether the last row is called a total, as no other is, and otherwise holds only numbers."""
    cells = [spelling.as_text(cell) for cell in grid[-1]]
    first = next((i for i, cell in enumerate(cells) if cell), 0)
    if (
        len(grid) < 3
        or not _TOTAL.fullmatch(cells[first])
        or grid[-1, first] in grid[:-1, first].tolist()
    ):
        return False
    rest = [cell for cell in cells[first + 1 :] if cell]
    return bool(rest) and all(map(spelling.is_number, rest))


def _is_empty(cells: Array) -> bool:
    return not any(map(spelling.as_text, cells))
