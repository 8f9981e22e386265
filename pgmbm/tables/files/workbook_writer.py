"""Writing Excel workbooks: a new one, or the user's own with some cells changed."""

import datetime
import io
import math
import re
import zipfile
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import numpy as np
import openpyxl
from lxml import etree
from openpyxl.cell import WriteOnlyCell
from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE
from openpyxl.utils import coordinate_to_tuple, get_column_letter

from pgmbm.io import spelling
from pgmbm.ir.errors import FileError
from pgmbm.tables.read_options import ReadOptions

#: Excel's own limits.
MAX_ROWS, MAX_COLUMNS, _MAX_LETTERS = 2**20, 2**14, 2**15 - 1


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
