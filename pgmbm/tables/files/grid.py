"""From the rows of a text file or a sheet to a table's columns."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pgmbm.io import spelling
from pgmbm.io.records import Record
from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import FileError
from pgmbm.tables.cells import Cells, Dialect, Sheet, from_arrays
from pgmbm.tables.column import Origin
from pgmbm.tables.files.asides import rows_aside

#: What pandas calls its own index column after reading it back.
ROW_NAMES = ("", "Unnamed: 0")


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
