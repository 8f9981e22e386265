"""Reading a later file of a table whose columns are known."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from pgmbm.io.text import FilePath
from pgmbm.ir.arguments import as_path
from pgmbm.ir.errors import PgmbmError
from pgmbm.tables.cells import Cells
from pgmbm.tables.encoding.labels import Labels
from pgmbm.tables.encoding.rows import matched
from pgmbm.tables.encoding.table import Encoding
from pgmbm.tables.files.data_file import read_cells
from pgmbm.tables.read_options import ReadOptions


def read_for(
    encoding: Encoding | None,
    path: FilePath,
    options: ReadOptions,
    *,
    keep_blank: bool = False,
) -> Cells:
    """As `read_cells`, but the known names and labels tell a header from a first row.

    A file alone may not: wavelengths above readings, or two rows of words, could be either.
    """

    def read(header: bool | None) -> Cells:
        return read_cells(path, replace(options, header=header), keep_blank=keep_blank)

    if encoding is None or options.header is not None or not as_path(path).is_file():
        return read(options.header)
    with suppress(PgmbmError):
        if encoding.has_header and _has_names(encoding, cells := read(True)):
            return cells
    if (cells := read(None)).names is None:
        return cells
    if all(cells.find(codec.name) is None for codec in encoding.codecs):
        with suppress(PgmbmError):
            if _starts_with_labels(encoding, whole := read(False)):
                return whole
    return cells


def _has_names(encoding: Encoding, cells: Cells) -> bool:
    return all(cells.find(codec.name) is not None for codec in encoding.codecs)


def _starts_with_labels(encoding: Encoding, cells: Cells) -> bool:
    """A word above a column of numbers raises an error."""
    first, places = matched(encoding.units(), encoding, cells.take(slice(1)))
    with np.errstate(invalid="ignore", over="ignore"):
        values = [
            (codec, codec.encode(first.column(place))[0][0])
            for codec, place in zip(encoding.codecs, places, strict=True)
        ]
    return any(isinstance(c, Labels) and c.is_text and not np.isnan(value) for c, value in values)
