"""Writing a table as text, a workbook, Parquet or an array. Users' text stays text."""

import codecs
import gzip
import io
import itertools
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import IO, Any, TextIO

import numpy as np

from pgmbm.io import spelling
from pgmbm.io.atomic import replacing
from pgmbm.io.text import FilePath, Text, plain_suffix
from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import FileError, InvalidValueError, PgmbmError, warn
from pgmbm.ir.rows import row_chunks
from pgmbm.tables.cells import Cells, Dialect
from pgmbm.tables.files.delimited import Delimited
from pgmbm.tables.read_options import ReadOptions

#: Any other unknown suffix gets text; under one of these, no program could open it.
_NOT_WRITTEN = {
    *(".mat", ".arff", ".libsvm", ".svm", ".idx", ".xls", ".xlsm", ".ods", ".json", ".jsonl"),
    *(".feather", ".h5", ".pkl", ".rds", ".sav", ".dta", ".html", ".zip", ".bz2", ".xz"),
}


def check_suffix(path: FilePath) -> None:
    if (suffix := plain_suffix(path)) in _NOT_WRITTEN:
        raise InvalidValueError(
            f"cannot write {path}: {suffix} files are not written; "
            f"choose .csv, .tsv, .xlsx, .parquet, .npy or .npz"
        )


def write_cells(target: FilePath | TextIO, cells: Cells) -> None:
    """Write CSV to a text stream, or a file as its name says, atomically."""
    if not isinstance(target, str | PathLike):
        dialect = replace(cells.dialect or Dialect(), newline="\n")
        target.writelines(_text_chunks(cells, dialect))
        return
    check_suffix(target)
    suffix = plain_suffix(target)
    with replacing(target) as file:
        is_packed = Path(target).suffix.lower() == ".gz"
        packed: Any = gzip.GzipFile("", "wb", fileobj=file, mtime=0) if is_packed else None
        with packed or nullcontext(file) as stream:
            if suffix in _BINARY:
                # These writers seek, which neither gzip nor a pipe allows.
                is_direct = not is_packed and stream.seekable()
                _BINARY[suffix](buffer := stream if is_direct else io.BytesIO(), cells)
                if not is_direct:
                    stream.write(buffer.getvalue())
            else:
                _write_text(stream, cells, _dialect(cells, suffix))


def _write_npy(file: IO[bytes], cells: Cells) -> None:
    values = cells.numbers()
    np.save(file, values if isinstance(values, np.ndarray) else values.toarray())


def _write_npz(file: IO[bytes], cells: Cells) -> None:
    if isinstance(values := cells.numbers(), np.ndarray):
        np.savez(file, data=values)
    else:
        from scipy import sparse

        sparse.save_npz(file, values.tocsr(), compressed=False)


def _write_xlsx(file: IO[bytes], cells: Cells) -> None:
    from pgmbm.tables.files.workbook import write_xlsx

    write_xlsx(file, cells)


def _write_parquet(file: IO[bytes], cells: Cells) -> None:
    from pgmbm.tables.files.parquet import write_parquet

    write_parquet(file, cells)


_BINARY: dict[str, Callable[[IO[bytes], Cells], None]] = {
    ".npy": _write_npy,
    ".npz": _write_npz,
    ".xlsx": _write_xlsx,
    ".parquet": _write_parquet,
    ".pq": _write_parquet,
}


def _dialect(cells: Cells, suffix: str) -> Dialect:
    """The table's own, unless the suffix asks for another delimiter than its source had."""
    dialect = cells.dialect or Dialect()
    if suffix != plain_suffix(cells.origin.path or ""):
        if suffix == ".tsv" and dialect.delimiter != "\t":
            return replace(dialect, delimiter="\t", titles=())
        if suffix == ".csv" and dialect.delimiter in "\t ":
            return replace(dialect, delimiter=",", titles=())
    return dialect


def _write_text(file: IO[bytes], cells: Cells, dialect: Dialect) -> None:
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
    encoder = codecs.getincrementalencoder(encoding)()
    file.writelines(map(encoder.encode, _text_chunks(cells, dialect)))


def _words(cells: Cells) -> list[str]:
    """Each different text, among the names and the cells."""
    arrays = [*cells.arrays, *(cells.row_names[1:] if cells.row_names else ())]
    objects = (array.tolist() for array in arrays if array.dtype == object)
    every = itertools.chain(cells.names or (), *objects)
    return list(dict.fromkeys(cell for cell in every if isinstance(cell, str)))


def _text_chunks(cells: Cells, dialect: Dialect) -> Iterator[str]:
    if marked := next((word for word in _words(cells) if spelling.protect_cell(word) != word), ""):
        warn(
            f"text such as {marked[:40]!r} is written after an apostrophe, or a spreadsheet would "
            f"run it. pgmbm reads it back without; for other programs, write .xlsx or .parquet"
        )
    # A new table also quotes the other delimiters, so that its own is found again.
    others = "" if cells.is_text or cells.dialect else ",;|\t#" + " " * (cells.shape[1] == 1)
    special = re.compile(f'["\r\n{re.escape(dialect.delimiter + others)}]')

    def line(row: Sequence[str], is_numeric: bool = False) -> str:
        if not is_numeric and special.search("".join(row)):
            row = [_quoted(cell) if special.search(cell) else cell for cell in row]
        return (dialect.delimiter.join(row) or '""') + dialect.newline

    is_numeric = cells.matrix is not None
    blocks = (cells.take(rows) for rows in row_chunks(len(cells), 16 * cells.shape[1]))
    bodies = ("".join(line(row, is_numeric) for row in _text_rows(b, dialect)) for b in blocks)
    first = next(bodies, "")
    for title in dialect.titles:
        parts = [part.strip('"') for part in title.split(dialect.delimiter)]
        safe = list(map(spelling.protect_cell, parts))
        yield title + dialect.newline if safe == parts else line(safe)
    if cells.names is not None:
        yield _header(cells, cells.names, dialect, line, first)
    yield first
    yield from bodies


def _quoted(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"'


def _header(
    cells: Cells, names: list[str], dialect: Dialect, line: Callable[[list[str]], str], body: str
) -> str:
    """The names as they are if they read back so, and else marked as text by apostrophes."""
    corner = [cells.row_names[0]] if cells.row_names else []
    if cells.matrix is not None:
        return line(list(map(spelling.protect, names)))
    headings = (dialect.headings.get(name, name) for name in names)
    plain = line(corner + [h if h[:1] == "'" else spelling.protect_cell(h) for h in headings])
    if cells.is_text or _read_names(plain + body) == corner + names:
        return plain
    return line(corner + ["'" + name for name in names])


def _read_names(content: str) -> list[str] | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            source = Text(content.replace("\r\n", "\n"), "utf-8", "\n")
            return Delimited("", source, ReadOptions(format="csv")).names
    except PgmbmError:
        return None


def _text_rows(cells: Cells, dialect: Dialect) -> Iterable[Sequence[str]]:
    mark = cells.origin.decimal or "."
    if cells.matrix is not None:
        values = cells.matrix if isinstance(cells.matrix, np.ndarray) else cells.matrix.toarray()
        values = values.view(np.uint8) if values.dtype == bool else values
        return (list(map(repr, row)) for row in values.tolist())
    arrays = itertools.chain(cells.row_names[1:] if cells.row_names else (), cells.arrays)
    return zip(*(_texts(array, mark, dialect.delimiter) for array in arrays), strict=True)


def _texts(array: Array, mark: str, delimiter: str) -> list[str]:
    gap = "NA" if delimiter == " " else ""
    is_plain = mark == "." and delimiter != ";"

    def spell(cell: object) -> str:
        if isinstance(cell, str):
            return spelling.protect_cell(cell) or gap
        text = spelling.as_text(cell)
        if spelling.parse_number(text, ".") is None:
            return spelling.protect_cell(text) or gap
        # A fourth decimal keeps 1,234 from being taken for a thousand.
        is_either = not is_plain and spelling.parse_number(text, None) is None
        return text.replace(".", mark) + "0" * is_either

    if array.dtype.kind in "iu":
        return list(map(str, array.tolist()))
    if array.dtype.kind == "f" and is_plain:
        return [spelling.as_text(cell) or gap for cell in array]
    return list(map(spell, array))
