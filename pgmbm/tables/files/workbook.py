"""Reading Excel workbooks, through openpyxl."""

import io
import itertools
import re
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import openpyxl

from pgmbm.io import limits, spelling
from pgmbm.io.archives import checked_zip
from pgmbm.io.records import Record
from pgmbm.ir.errors import FileError
from pgmbm.tables.cells import Cells
from pgmbm.tables.files import arrays, grid
from pgmbm.tables.files.header import HEAD_ROWS, find_start
from pgmbm.tables.files.workbook_writer import MAX_COLUMNS, MAX_ROWS, Workbook
from pgmbm.tables.read_options import ReadOptions

_CODE = re.compile(r"""(("[A-Za-z][^"]*"|\\[A-Za-z])("[^"]*"|\\.|-)*)?00+""")
_BARE_FORMULA = re.compile(rb"</f>(<v ?/>|<v></v>)?</c>")

Rows = dict[int, list[Any]]


def read_xlsx(
    path: object, content: bytes, options: ReadOptions, keep_blank: bool, limit: int
) -> Cells:
    """The sheet `key`, or the only visible one that holds a table."""
    # XML is slow to parse and packs less tightly than arrays do.
    packed = checked_zip(path, io.BytesIO(content), limit // 4, "a workbook")
    with packed, limits.parsing(path, "a workbook"), warnings.catch_warnings(action="ignore"):
        parts = (packed.read(part) for part in packed.namelist() if "worksheets/" in part)
        has_bare_formulas = any(map(_BARE_FORMULA.search, parts))
        book = openpyxl.load_workbook(
            io.BytesIO(content), read_only=True, data_only=True, keep_links=False
        )
        sheets = {sheet.title: sheet for sheet in book.worksheets}
        if options.key is None and len(sheets) > 1:
            ranks = {name: _rank(path, sheet) for name, sheet in sheets.items()}
            sheets = {name: sheets[name] for name in sheets if ranks[name] == max(ranks.values())}
        name = arrays.chosen(path, "sheet", list(sheets), options.key)
        rows = dict(_rows(path, sheets[name], options.skip_rows or 0))
        if not any(rows.values()):
            raise FileError(f"{path}: sheet {name!r} is empty")
        if has_bare_formulas:
            _check_formulas(path, content, sheets[name])
    return _table(Workbook(path, options, content, sheets[name]._worksheet_path), rows, keep_blank)


def _rank(path: object, sheet: Any) -> int:
    """0 for a sheet that is hidden or empty, 1 for one of notes, and 2 for a table."""
    rows = list(itertools.islice(filter(None, (row for _, row in _rows(path, sheet, 0))), 50))
    if sheet.sheet_state != "visible" or not rows:
        return 0
    is_wide = any(len(row) - row.count(None) > 1 for row in rows)
    has_numbers = sum(isinstance(cell, int | float) for row in rows for cell in row) > 1
    return 1 + (is_wide or has_numbers or len(rows) == 50)


def _rows(path: object, sheet: Any, skip: int) -> Iterator[tuple[int, list[Any]]]:
    """The rows that the sheet stores, by number. One of empty cells alone is an empty list."""
    sheet.reset_dimensions()  # the stated size may be wrong
    n_empty = 0
    for number, stored in enumerate(sheet.iter_rows(), 1):
        row = [_value(cell) for cell in stored]
        n_empty += row.count(None)
        if number > MAX_ROWS or len(row) > MAX_COLUMNS or n_empty > limits.MAX_UNMENTIONED:
            raise FileError(
                f"{path}, line {number}: the sheet passes Excel's size, or the limit of "
                f"{limits.MAX_UNMENTIONED:,} empty cells; save the table as CSV"
            )
        if row and number > skip:
            yield number, row if any(map(spelling.as_text, row)) else []


def _value(cell: Any) -> Any:
    """A whole number that is shown as 00712 or SKU-0042 is that code."""
    if (
        type(cell.value) is not int
        or cell.value < 0
        or not _CODE.fullmatch(cell.number_format or "")
    ):
        return cell.value
    prefix, digits = cell.number_format.rstrip("0"), len(cell.number_format)
    return re.sub(r'["\\]', "", prefix) + str(cell.value).zfill(digits - len(prefix))


def _check_formulas(path: object, content: bytes, results: Any) -> None:
    """Refuse a formula that no program has worked out, which would be read as a gap."""
    book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, keep_links=False)
    sheet = book[results.title]
    sheet.reset_dimensions()
    for written, read in zip(sheet.iter_rows(), results.iter_rows(), strict=True):
        for cell, result in zip(written, read, strict=True):
            if cell.data_type == "f" and result.value is None and result.data_type == "n":
                raise FileError(
                    f"{path}: the formula in {cell.coordinate} has no stored result; "
                    f"open the workbook in a spreadsheet and save it"
                )


def _table(book: Workbook, rows: Rows, keep_blank: bool) -> Cells:
    path, width = book.path, max(map(len, rows.values()))
    filled = [number for number, row in rows.items() if row]
    if len(rows) * width > sum(map(len, rows.values())) + limits.MAX_UNMENTIONED:
        raise FileError(
            f"{path} has over {limits.MAX_UNMENTIONED:,} empty cells, which is the limit"
        )
    rows = {number: row + [None] * (width - len(row)) for number, row in rows.items()}
    head = [Record(n, list(map(spelling.as_text, rows[n]))) for n in filled[:HEAD_ROWS]]
    first, is_header, _ = find_start(path, head, book.options, spaced=False)
    lines = filled
    if (
        keep_blank
        and (filled[-1] - filled[0]) * width <= len(rows) * width + limits.MAX_UNMENTIONED
    ):
        lines = list(range(filled[0], filled[-1] + 1))
    lines = [number for number in lines if number >= first.line + is_header]
    table = np.empty((len(lines), width), object)
    for i, number in enumerate(lines):
        table[i] = rows.get(number)
    # A leading apostrophe in a sheet is part of the name, and not the mark that CSV needs.
    header = Record(first.line, ["'" * name.startswith("'") + name for name in first.cells])
    return grid.to_cells(book, header if is_header else None, table, lines, keep_blank)
