"""Rows in a user's own terms, turned into the values of a model's units."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from pgmbm.io.files import FilePath
from pgmbm.ir.arguments import Array, as_path
from pgmbm.ir.data import as_frame, is_named, places_by_name, remembered, remembering
from pgmbm.ir.errors import InvalidValueError, PgmbmError, warn
from pgmbm.ir.model import Model
from pgmbm.ir.rows import row_chunks
from pgmbm.ir.units import Units
from pgmbm.tables.cells import Cells, as_cells
from pgmbm.tables.column import Column
from pgmbm.tables.encoding.labels import Labels
from pgmbm.tables.encoding.table import Encoding
from pgmbm.tables.files.data_file import read_cells
from pgmbm.tables.matrices import Encoded
from pgmbm.tables.read_options import ReadOptions


def cells_of(model: Model, data: Any) -> Cells:
    """A Series, a flat list or a mapping of single values is one row."""
    data = as_frame(data)
    if hasattr(data, "iloc") and data.ndim == 1:
        data = data.to_frame().T
    elif isinstance(data, list | tuple) and data and np.isscalar(data[0]):
        data = [data]
    elif isinstance(data, np.ndarray) and data.ndim == 1 and len(model.units.observed) > 1:
        data = data[None]
    options = ReadOptions(na=model.encoding.na if model.encoding else None)
    return as_cells(data, options)


def positions(units: Units, encoding: Encoding | None, cells: Cells) -> list[int]:
    """Where the observed units' columns are: by name, or in order if either side has no names."""
    columns, source_name = units.take(units.observed), cells.origin.path or "the data"
    wanted = [str(label) for label in columns.labels]
    source = wanted if encoding is None else encoding.names
    has_names = is_named(columns) if encoding is None else encoding.has_header
    header = cells.names
    if cells.frame is not None and (header is None or encoding is None):
        header = [*cells.frame.columns, *(header or ())[cells.frame.shape[1] :]]
    if header and (
        found := places_by_name(columns, header, has_names=has_names, source=source_name)
    ):
        return found
    if cells.shape[1] == len(wanted):
        return list(range(len(wanted)))
    if cells.shape[1] != len(source):
        whole = f", of the {len(source)} that it was made from" * (len(source) > len(wanted))
        raise InvalidValueError(
            f"{source_name} has {cells.shape[1]} columns, but the model has {len(wanted)}{whole}"
        )
    places = {name: position for position, name in enumerate(source)}
    return [places[name] for name in wanted]


def named_after(model: Model, data: Any) -> Model:
    """A model whose labels are only positions takes the names of its first named data."""
    units, encoding = model.units, model.encoding
    columns, header = units.take(units.observed), getattr(as_frame(data), "columns", None)
    header = data.names if isinstance(data, Cells) else header
    if header is None or (encoding.has_header if encoding else is_named(columns)):
        return model
    if remembered(columns) or places_by_name(columns, header, has_names=False):
        return model
    if encoding is not None and len(header) == len(encoding.names):
        places = [encoding.names.index(label) for label in columns.labels]
    elif len(header) == len(columns):
        places = list(range(len(header)))
    else:
        return model  # reading the rows will name the fault
    return replace(model, units=remembering(units, places, list(header)))


def matched(units: Units, encoding: Encoding | None, cells: Cells) -> tuple[Cells, list[int]]:
    """The cells as this model reads them, whatever rows stand beside them, and `positions`."""
    places = positions(units, encoding, cells)
    labels: dict[int, Sequence[str]] = dict.fromkeys(places, ())
    if encoding is not None:
        for place, codec in zip(places, encoding.codecs_of(units), strict=True):
            labels[place] = codec.labels if isinstance(codec, Labels) and codec.is_text else ()
    return cells.expecting(labels), places


def plain_rows(units: Units, cells: Cells) -> Any:
    """For a model with no encoding: the numbers in its columns, whatever the others hold."""
    if cells.matrix is not None and cells.names is None:
        return cells.matrix
    cells, places = matched(units, None, cells)
    return _joined([cells.column(place).numbers() for place in places], len(cells))


def encode(encoding: Encoding, units: Units, cells: Cells) -> Encoded:
    """A row of the observed units for each row of the data. Sparse data stays sparse.

    A cell that no state stands for is summed out, and charged as a value seen once in the rows
    that the encoding was made from. That raises a warning.
    """
    codecs, is_spin = encoding.codecs_of(units), units.is_spin[units.observed]
    cells, places = matched(units, encoding, cells)
    log_factor, n_unseen = np.zeros(len(cells)), np.zeros(len(cells), np.int64)
    is_plain = places == list(range(cells.shape[1])) and not is_spin.any()
    if is_plain and all(c.headings() == [0, 1] for c in codecs) and holds_bits(cells.matrix):
        return Encoded(cells.matrix, log_factor=log_factor, n_unseen=n_unseen)

    is_sparse, examples, columns = hasattr(cells.matrix, "tocsr"), [], []
    for codec, place, as_spin in zip(codecs, places, is_spin, strict=True):
        column = cells.column(place)
        with np.errstate(invalid="ignore", over="ignore"):
            values, log_share = codec.encode(column)
        is_unknown = np.isnan(values)
        log_factor += np.where(is_unknown, 0.0, log_share)
        if (is_unseen := is_unknown & ~column.missing).any():
            n_unseen += is_unseen
            examples.append(_example(column, is_unseen))
        values = 2 * values - 1 if as_spin else values
        if states := codec.unit().n_states:
            values = values.astype(np.float32 if is_unknown.any() or states > 127 else np.int8)
        columns.append(_sparse_column(values) if is_sparse else values)
    if examples:
        chance, more = encoding.n_rows + 1, "; ..." * (len(examples) > 3)
        log_factor -= n_unseen * math.log(chance)
        warn(
            f"cells with values that the model never saw: {n_unseen.sum():,} "
            f"({'; '.join(examples[:3])}{more}). They tell it nothing about their rows, and in a "
            f"score each has probability 1/{chance:,}"
        )
    return Encoded(_joined(columns, len(cells)), log_factor=log_factor, n_unseen=n_unseen)


def unit_rows(model: Model, data: Any) -> Any:
    """Data as training and inference take it: encoded, if the model has an encoding."""
    if data is None or isinstance(data, Encoded):
        return data
    if model.encoding is not None:
        return encode(model.encoding, model.units, cells_of(model, data))
    return plain_rows(model.units, data) if isinstance(data, Cells) else data


def holds_bits(matrix: Any) -> bool:
    """Whether this is an array or a sparse matrix of nothing but 0, 1 and NaN."""
    if matrix is None:
        return False
    values = matrix.tocsr().data[:, None] if hasattr(matrix, "tocsr") else matrix
    chunks = (values[rows] for rows in row_chunks(*values.shape))
    return all(((chunk == 0) | (chunk == 1) | (chunk != chunk)).all() for chunk in chunks)


def _example(column: Column, is_unseen: Array) -> str:
    row = int(is_unseen.argmax())
    return f"{column.levels[column.codes[row]][:40]!r} at {column.place(row)}"


def _sparse_column(values: Array) -> Any:
    from scipy import sparse

    return sparse.csc_array(values[:, None])


def _joined(columns: list[Any], n_rows: int) -> Any:
    if not columns:
        return np.empty((n_rows, 0))
    if isinstance(columns[0], np.ndarray):
        return np.column_stack(columns)
    from scipy import sparse

    return sparse.hstack(columns).tocsr()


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
