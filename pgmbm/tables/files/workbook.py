"""Reading Excel workbooks, and writing a new one or the user's own with some cells changed."""

import datetime
import io
import itertools
import math
import re
import warnings
import zipfile
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import numpy as np
import openpyxl
from lxml import etree
from openpyxl.cell import WriteOnlyCell
from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE
from openpyxl.utils import coordinate_to_tuple, get_column_letter

from pgmbm.io import limits, spelling
from pgmbm.io.archives import checked_zip
from pgmbm.io.records import Record
from pgmbm.ir.errors import FileError
from pgmbm.tables.cells import Cells
from pgmbm.tables.files import arrays, grid
from pgmbm.tables.files.header import HEAD_ROWS, find_start
from pgmbm.tables.read_options import ReadOptions

_CODE = re.compile(r"""(("[A-Za-z][^"]*"|\\[A-Za-z])("[^"]*"|\\.|-)*)?00+""")
_BARE_FORMULA = re.compile(rb"</f>(<v ?/>|<v></v>)?</c>")

Rows = dict[int, list[Any]]

#: Excel's own limits.
MAX_ROWS, MAX_COLUMNS, _MAX_LETTERS = 2**20, 2**14, 2**15 - 1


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


def _table(book: "Workbook", rows: Rows, keep_blank: bool) -> Cells:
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


class Workbook(NamedTuple):
    path: object
    options: ReadOptions
    content: bytes
    #: The name of the sheet's XML in the archive.
    part: str

    def write(self, file: IO[bytes], edits: dict[int, dict[int, Any]]) -> None:
        """With new cells at {row: {place: value}}.

        Only that sheet's XML changes. Saving by openpyxl would lose charts and formulas' results.
        """
        with zipfile.ZipFile(io.BytesIO(self.content)) as old, zipfile.ZipFile(file, "w") as new:
            for entry in old.infolist():
                content = old.read(entry)
                if entry.filename == self.part:
                    content = self._edited(content, edits)
                elif entry.filename.endswith("workbook.xml") and b"fullCalcOnLoad" not in content:
                    content = content.replace(b"<calcPr", b'<calcPr fullCalcOnLoad="1"')
                new.writestr(entry, content)

    def _edited(self, content: bytes, edits: dict[int, dict[int, Any]]) -> bytes:
        root = etree.fromstring(content, etree.XMLParser(resolve_entities=False))
        space, table = f"{{{etree.QName(root).namespace}}}", root.find("{*}sheetData")
        etree.strip_elements(root, "{*}dimension")  # optional, and stale if columns are added
        rows = dict(_numbered(table))
        for line, values in edits.items():
            row = rows.setdefault(line, etree.Element(space + "row", r=str(line)))
            row.attrib.pop("spans", None)
            cells = dict(_numbered(row, line))
            for place, value in values.items():
                name = f"{get_column_letter(place + 1)}{line}"
                cell = cells.setdefault(place + 1, etree.Element(space + "c", r=name))
                if cell.find("{*}f") is not None:
                    raise FileError(
                        f"{self.path}: the gap in {name} is a formula, which filling it would "
                        f"lose; clear the cell, or write .csv or .parquet"
                    )
                cell[:], (kind, text) = [], _stored(value)
                cell.set("t", "inlineStr" if kind == "s" and text else "n" if kind == "s" else kind)
                if text:
                    holder = etree.SubElement(cell, space + "is") if kind == "s" else cell
                    etree.SubElement(holder, space + ("t" if kind == "s" else "v")).text = text
            row[:] = [cells[place] for place in sorted(cells)]
        table[:] = [rows[line] for line in sorted(rows)]
        return etree.tostring(root, encoding="UTF-8", xml_declaration=True)


def _numbered(parent: Any, line: int | None = None) -> Iterator[tuple[int, Any]]:
    """The rows of a sheet, or the cells of a line. One that has no address follows the last."""
    number = 0
    for child in parent.iterfind("{*}c" if line else "{*}row"):
        given = child.get("r")
        number = number + 1 if not given else coordinate_to_tuple(given)[1] if line else int(given)
        child.set("r", f"{get_column_letter(number)}{line}" if line else str(number))
        yield number, child


def write_rows(file: IO[bytes], rows: list[list[Any]]) -> None:
    """A new workbook of one sheet."""
    if len(rows) > MAX_ROWS or len(rows[0]) > MAX_COLUMNS:
        raise FileError("the table does not fit a sheet; write .csv or .parquet")
    for word in {cell for row in rows for cell in row if isinstance(cell, str)}:
        _stored(word)  # openpyxl cannot clean up after a fault half way
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("data")
    for row in rows:
        sheet.append([_cell(sheet, value) for value in row])
    book.save(file)


def _cell(sheet: Any, value: Any) -> Any:
    is_time = isinstance(value, datetime.date | datetime.time | datetime.timedelta)
    # A sheet has no time zones, no years before 1900, and nothing finer than a millisecond.
    if is_time and not re.search(
        r"^1[0-8]\d\d-|^0\d{3}-|\.\d{3}0*[1-9]|[+-]\d\d:\d\d$", str(value)
    ):
        return value
    kind, text = _stored(value)
    cell = WriteOnlyCell(sheet, text or None)
    cell.data_type = kind if text else "n"
    return cell


def _stored(value: Any) -> tuple[str, str]:
    """A cell's type and text. Text stays so even if it starts with =, and no digit is lost."""
    if isinstance(value, bool | np.bool_):
        return "b", str(int(value))
    text = value if isinstance(value, str) else spelling.as_text(value)
    if len(text) > _MAX_LETTERS or ILLEGAL_CHARACTERS_RE.search(text):
        raise FileError(f"a sheet cannot hold the text {text[:40]!r}; write .csv or .parquet")
    is_real = isinstance(value, float | np.floating) and math.isfinite(value)
    is_whole = isinstance(value, int | np.integer) and abs(int(value)) < 10**15
    return "n" if is_real or is_whole else "s", text
