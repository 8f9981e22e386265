"""Writing a table as text, a workbook, Parquet or an array. No given cell changes on the way."""

import codecs
import io
import itertools
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from os import PathLike
from typing import IO, Any, TextIO

import numpy as np

from pgmbm.io import spelling
from pgmbm.io.files import FilePath, Text, plain_suffix, writing
from pgmbm.ir.errors import FileError, InvalidValueError, PgmbmError, warn
from pgmbm.ir.rows import row_chunks
from pgmbm.tables.cells import Cells, Dialect
from pgmbm.tables.files.delimited import Delimited
from pgmbm.tables.frames import typed, write_parquet
from pgmbm.tables.read_options import ReadOptions

_BINARY = (".xlsx", ".parquet", ".pq", ".npy", ".npz")
#: Any other unknown suffix gets text; under one of these, no program could open it.
_NOT_WRITTEN = {
    *(".mat", ".arff", ".libsvm", ".svm", ".idx", ".xls", ".xlsm", ".ods", ".json", ".jsonl"),
    *(".feather", ".h5", ".pkl", ".rds", ".sav", ".dta", ".html", ".zip"),
}


def check_suffix(path: FilePath) -> None:
    if (suffix := plain_suffix(path)) in _NOT_WRITTEN:
        raise InvalidValueError(
            f"cannot write {path}: {suffix} files are not written; "
            f"choose .csv, .tsv, .xlsx, .parquet, .npy or .npz"
        )


def keeps_file(cells: Cells, suffix: str) -> bool:
    """Whether all that the table's own file holds is written again, under this suffix."""
    if (sheet := cells.sheet) is None:
        return suffix in (".npy", ".parquet", ".pq")
    if sheet.header_line is None and cells.names is not None:
        return False
    if cells.dialect is None:
        return suffix == ".xlsx" and plain_suffix(cells.origin.path or "") != ".xlsm"
    return suffix not in _BINARY and _dialect(cells, suffix) == cells.dialect


def write_cells(target: FilePath | TextIO, cells: Cells) -> None:
    """Write CSV to a text stream, or a file as its name says, atomically."""
    if not isinstance(target, str | PathLike):
        target.writelines(_text_chunks(cells, None, replace(_dialect(cells, ""), newline="\n")))
        return
    check_suffix(target)
    suffix = plain_suffix(target)
    with writing(target) as file:
        if suffix not in _BINARY:
            _write_text(file, cells, suffix)
            return
        # These writers seek, which neither a packer nor a pipe allows.
        is_direct = str(target).lower().endswith(suffix) and file.seekable()
        _write_binary(file if is_direct else (buffer := io.BytesIO()), cells, suffix)
        if not is_direct:
            file.write(buffer.getvalue())


def _write_binary(file: IO[bytes], cells: Cells, suffix: str) -> None:
    sheet = cells.sheet
    if suffix == ".xlsx":
        from pgmbm.tables.files.workbook import write_rows

        if sheet is not None and keeps_file(cells, suffix):
            return sheet.file.write(file, cells.edits())
        whole = cells.with_row_names()
        columns = [typed(whole, position).tolist() for position in range(whole.shape[1])]
        rows = _with_asides(cells, list(map(list, zip(*columns, strict=True))))
        return write_rows(file, [whole.names, *rows] if whole.names else rows)
    if sheet is not None and sheet.asides:
        raise FileError(f"{suffix} has no place for rows that are no data; write .csv or .xlsx")
    if suffix in (".parquet", ".pq"):
        return write_parquet(file, cells)
    values = _numbers(cells.with_row_names())
    if suffix == ".npy":
        return np.save(file, values if isinstance(values, np.ndarray) else values.toarray())
    if isinstance(values, np.ndarray):
        return np.savez(file, data=values)
    from scipy import sparse

    return sparse.save_npz(file, values.tocsr(), compressed=False)


def _numbers(cells: Cells) -> Any:
    for position in (i for i, array in enumerate(cells.arrays) if array.dtype.kind != "f"):
        for row, cell in enumerate(typed(cells, position).tolist()):
            is_exact = isinstance(cell, int | np.number) and cell == float(cell)
            if not (is_exact or cell is None or isinstance(cell, float)):
                raise FileError(
                    f"{cells.column(position).place(row)}: an array cannot hold {str(cell)[:40]!r} "
                    f"as it is; write .csv, .xlsx or .parquet"
                )
    return cells.numbers()


def _with_asides(cells: Cells, rows: list[list[Any]]) -> list[list[Any]]:
    for position, row in reversed(cells.sheet.asides if cells.sheet else ()):
        rows.insert(position, row + [None] * (len(rows[0]) - len(row)))
    return rows


def _dialect(cells: Cells, suffix: str) -> Dialect:
    """The table's own, unless the suffix asks for another delimiter than its source had."""
    dialect = cells.dialect or Dialect()
    if suffix != plain_suffix(cells.origin.path or ""):
        if suffix == ".tsv":
            return replace(dialect, delimiter="\t")
        if suffix == ".csv" and dialect.delimiter in "\t ":
            return replace(dialect, delimiter=",")
    return dialect


def _write_text(file: IO[bytes], cells: Cells, suffix: str) -> None:
    dialect = _dialect(cells, suffix)
    letters, encoding = "".join(_words(cells)), dialect.encoding
    if cells.dialect is None and not letters.isascii():
        encoding = "utf-8-sig"  # or Excel takes UTF-8 for a local code page
    try:
        letters.encode(encoding)
    except UnicodeError as error:
        if encoding.startswith("utf"):
            raise FileError(f"the table holds text that cannot be written: {error}") from None
        warn(f"wrote UTF-8, since {encoding} cannot spell every label")
        encoding = "utf-8-sig"
    for chunk in codecs.iterencode(_text_chunks(cells, suffix, dialect), encoding):
        file.write(chunk)


def _words(cells: Cells) -> list[str]:
    """Each different text, among the names and the cells."""
    cells = cells.with_row_names()
    objects = (array.tolist() for array in cells.arrays if array.dtype == object)
    every = itertools.chain(cells.names or (), *objects)
    return list(dict.fromkeys(cell for cell in every if isinstance(cell, str)))


def _text_chunks(cells: Cells, suffix: str | None, dialect: Dialect) -> Iterator[str]:
    """`suffix` is None for a stream, which has its own line ends."""
    if marked := next((word for word in _words(cells) if spelling.protect_cell(word) != word), ""):
        warn(
            f"text such as {marked[:40]!r} is written after an apostrophe, or a spreadsheet would "
            f"run it. pgmbm reads it back without; for other programs, write .xlsx or .parquet"
        )
    # A new table also quotes the other delimiters, so that its own is found again.
    others = "" if cells.is_text or cells.dialect else ",;|\t#" + " " * (cells.shape[1] == 1)
    special = re.compile(f'["\r\n{re.escape(dialect.delimiter + others)}]')
    mark, delimiter = cells.origin.decimal or ".", dialect.delimiter

    def joined(row: Sequence[str]) -> str:
        if special.search("".join(row)):
            row = ['"' + c.replace('"', '""') + '"' if special.search(c) else c for c in row]
        return delimiter.join(row) or '""'

    def block(rows: Iterable[Sequence[str]]) -> str:
        return "".join(joined(row) + dialect.newline for row in rows)

    if cells.sheet is not None and keeps_file(cells, suffix or ""):
        edits = {
            line: {place: _spelt(value, mark, delimiter) for place, value in values.items()}
            for line, values in cells.edits().items()
        }
        file = cells.sheet.file
        ends = ("\n" if suffix is None else end for end in file.source.line_ends())
        yield "".join(line + next(ends, "") for line in file.with_edits(edits, joined))
        return
    whole = cells.with_row_names()
    parts = (whole.take(rows) for rows in row_chunks(len(cells), 16 * cells.shape[1]))
    bodies = (block(_text_rows(part, mark, delimiter)) for part in parts)
    if cells.sheet is not None and cells.sheet.asides:
        rows = _with_asides(cells, list(map(list, zip(*whole.arrays, strict=True))))
        bodies = (block([[_spelt(cell, mark, delimiter) for cell in row]]) for row in rows)
    first = next(bodies, "")
    if (names := whole.names) is not None:
        # The names as they are if they read back so, and else marked as text by apostrophes.
        header = block(
            [[name if name[:1] == "'" else spelling.protect_cell(name) for name in names]]
        )
        if cells.matrix is not None:
            header = block([list(map(spelling.protect, names))])
        elif not cells.is_text and _read_names(header + first) != names:
            header = block([["'" * bool(name) + name for name in names]])
        yield header
    yield first
    yield from bodies


def _read_names(content: str) -> list[str] | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            source = Text(content.replace("\r\n", "\n"), "utf-8", content)
            return Delimited("", source, ReadOptions(format="csv")).names
    except PgmbmError:
        return None


def _text_rows(cells: Cells, mark: str, delimiter: str) -> Iterable[Sequence[str]]:
    if cells.matrix is not None:
        values = cells.matrix if isinstance(cells.matrix, np.ndarray) else cells.matrix.toarray()
        values = values.view(np.uint8) if values.dtype == bool else values
        return (list(map(repr, row)) for row in values.tolist())
    columns = ([_spelt(cell, mark, delimiter) for cell in array] for array in cells.arrays)
    return zip(*columns, strict=True)


def _spelt(cell: object, mark: str, delimiter: str) -> str:
    text = cell if isinstance(cell, str) else spelling.as_text(cell)
    if not text:
        return "NA" if delimiter == " " else ""
    if isinstance(cell, float | int | np.number) and mark == "." and delimiter != ";":
        return text
    if isinstance(cell, str) or spelling.parse_number(text, ".") is None:
        return spelling.protect_cell(text)
    # A fourth decimal keeps 1,234 from being taken for a thousand.
    is_either = (mark == "," or delimiter == ";") and spelling.parse_number(text, None) is None
    return text.replace(".", mark) + "0" * is_either
