"""A user's table, cell by cell as it was given, so that it can be written back untouched."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from os import PathLike
from typing import Any

import numpy as np

from pgmbm.io import spelling
from pgmbm.ir.arguments import Array
from pgmbm.ir.data import as_frame, finder
from pgmbm.ir.errors import FileError, InvalidValueError
from pgmbm.tables import matrices
from pgmbm.tables.column import Column, Origin, missing_numbers, names_numbers
from pgmbm.tables.read_options import ReadOptions


@dataclass(frozen=True)
class Dialect:
    """How a text file is laid out."""

    delimiter: str = ","
    encoding: str = "utf-8"
    newline: str = "\n"


@dataclass(frozen=True, eq=False)
class Sheet:
    """Where a table stands in its file, so that cells can be put there and all else be kept."""

    #: The reader of a text file or a workbook, which can write it again.
    file: Any
    header_line: int | None
    #: Each column's place in a row of `width` cells, and its cells as they were read.
    places: Sequence[int]
    width: int
    given: Sequence[Array]
    #: The rows that are no data, each with the number of rows of data above it.
    asides: Sequence[tuple[int, list[Any]]]


@dataclass(frozen=True, eq=False)
class Cells:
    """Either one numeric `matrix`, dense or sparse, or an array of cells for each column."""

    names: list[str] | None
    arrays: Sequence[Array] = ()
    matrix: Any = None
    origin: Origin = field(default_factory=Origin)
    categories: Mapping[int, list[str]] = field(default_factory=dict)
    #: The columns whose categories are declared to be in order.
    ordered: frozenset[int] = frozenset()
    #: What `expecting` was told, for the columns where it matters.
    expected: Mapping[int, Sequence[str]] = field(default_factory=dict)
    #: An unnamed first column, with its heading.
    row_names: tuple[str, Array] | None = None
    dialect: Dialect | None = None
    #: Whether every cell came as text, so that a number is one only by its spelling.
    is_text: bool = False
    #: The DataFrame that the cells came from.
    frame: Any = None
    sheet: Sheet | None = None
    #: The columns that a model takes as numbers, so that 1.10 is known to mean 1.1 there.
    measured: frozenset[int] = frozenset()
    #: The columns in which gaps have been filled.
    changed: frozenset[int] = frozenset()

    @classmethod
    def of(cls, columns: Mapping[str, Any], like: Cells | None = None) -> Cells:
        """A new table, written with the delimiter and decimal mark of `like`."""
        arrays = [_as_array(values) for values in columns.values()]
        if len({len(array) for array in arrays}) > 1:
            raise InvalidValueError("the columns of a table must be equally long")
        origin = Origin(decimal=like.origin.decimal if like else ".", na=("",))
        return cls(
            list(map(str, columns)), arrays, origin=origin, dialect=like.dialect if like else None
        )

    @property
    def shape(self) -> tuple[int, int]:
        if self.matrix is not None:
            return self.matrix.shape
        return len(self.arrays[0]) if self.arrays else 0, len(self.arrays)

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    def column(self, position: int) -> Column:
        position = range(self.shape[1])[position]
        if self.matrix is None:
            return self._columns[position]
        if isinstance(self.matrix, np.ndarray):
            return self._column(position, np.asarray(self.matrix[:, position]))
        return self._column(position, self._by_column[:, [position]].toarray().ravel())

    def columns(self) -> Iterator[Column]:
        return map(self.column, range(self.shape[1]))

    def with_row_names(self) -> Cells:
        """With the names of its rows, if it has any, as a first column."""
        if self.row_names is None:
            return self
        corner, first = self.row_names
        measured = frozenset(position + 1 for position in self.measured)
        names, arrays = [corner, *(self.names or ())], [first, *self.arrays]
        same: Any = {name: getattr(self, name) for name in ("origin", "dialect", "is_text")}
        return Cells(names, arrays, measured=measured, **same)

    def find(self, name: str) -> int | None:
        """The column of this name, or else the only one that differs in case or spaces alone."""
        return self._finder(name)

    def take(self, rows: slice | Array) -> Cells:
        lines, matrix = self.origin.lines, self.matrix
        if matrix is not None:
            matrix = matrices.taken(
                matrix if isinstance(matrix, np.ndarray) else matrix.tocsr(), rows
            )
        return replace(
            self,
            arrays=[array[rows] for array in self.arrays],
            matrix=matrix,
            origin=replace(self.origin, lines=None if lines is None else lines[rows]),
            row_names=self.row_names and (self.row_names[0], self.row_names[1][rows]),
            frame=None if self.frame is None else self.frame.iloc[rows],
            sheet=None,
        )

    def expecting(self, labels: Mapping[int, Sequence[str]]) -> Cells:
        """As a model with these labels reads it; a column of numbers has none."""
        if self.matrix is not None:
            return self
        changed = {i: own for i, own in labels.items() if self.column(i).depends_on(own)}
        return replace(self, expected={**self.expected, **changed}) if changed else self

    def filled(self, values: Mapping[int, Any]) -> Cells:
        """With each missing cell of these columns taken from `values`, which has one a row."""
        arrays = [column.cells for column in self.columns()]
        for position, fills in values.items():
            arrays[position] = _filled(self.column(position), self._fitting(fills))
        return replace(self, arrays=arrays, matrix=None, changed=self.changed.union(values))

    def extended(self, columns: Mapping[str, Any]) -> Cells:
        """With further columns. A table without a header stays without."""
        arrays = [column.cells for column in self.columns()]
        arrays += [self._fitting(values) for values in columns.values()]
        names = None if self.names is None else [*self.names, *columns]
        check_names(names, None)
        return replace(self, names=names, arrays=arrays, matrix=None)

    def edits(self) -> dict[int, dict[int, Any]]:
        """{line: {place: value}}: what has been filled in or added since the sheet was read."""
        sheet, lines, found = self.sheet, self.origin.lines, defaultdict[int, dict[int, Any]](dict)
        assert sheet is not None
        assert lines is not None
        for place, old, new in zip(sheet.places, sheet.given, self.arrays, strict=False):
            for row in np.flatnonzero(old != new):
                found[lines[row]][place] = new[row]
        added = list(zip(self.names or (), self.arrays, strict=False))[len(sheet.places) :]
        for place, (name, values) in enumerate(added, sheet.width):
            for line, value in [(sheet.header_line or 0, name), *zip(lines, values, strict=True)]:
                found[line][place] = value
        return found

    def numbers(self) -> Any:
        """The matrix, or every column as float64."""
        if self.matrix is not None:
            return self.matrix
        values = np.empty(self.shape)
        for position, array in enumerate(self.arrays):
            values[:, position] = self._column(position, array).numbers()
        return values

    def to_frame(self) -> Any:
        from pgmbm.tables.frames import to_frame

        return to_frame(self)

    def _fitting(self, values: Any) -> Array:
        array = _as_array(values)
        if len(array) != len(self):
            raise InvalidValueError(f"{len(array)} values do not fit {len(self)} rows")
        return array

    def _column(self, position: int, cells: Array) -> Column:
        name = None if self.names is None else self.names[position]
        declared, expected = self.categories.get(position), self.expected.get(position)
        return Column(name, position, cells, self.origin, declared, expected)

    @cached_property
    def _columns(self) -> list[Column]:
        return [self._column(position, array) for position, array in enumerate(self.arrays)]

    @cached_property
    def _by_column(self) -> Any:
        return self.matrix.tocsc()

    @cached_property
    def _finder(self) -> Callable[[str], int | None]:
        return finder(self.names or ())


def as_cells(data: Any, options: ReadOptions | None = None) -> Cells:
    """Data in memory as cells. A numeric array or a sparse matrix is not copied."""
    options = options or ReadOptions()
    if isinstance(data := as_frame(data), Cells):
        return data
    if isinstance(data, str | PathLike):
        raise InvalidValueError(f"data must be a table, not the name {str(data)!r}")
    if hasattr(data, "iloc"):
        from pgmbm.tables.frames import from_frame

        return from_frame(data, options)
    names = None
    if hasattr(data, "columns") and hasattr(data, "values"):
        names, data = data.columns, data.values
    if np.ma.is_masked(data):
        data = np.where(data.mask, np.nan, data.data)
    if not hasattr(data, "tocsr"):
        data = _as_rows(data)
    if data.dtype.kind in "biuf":
        return from_matrix(data, options, names)
    return from_arrays(names, list(data.T), options, Origin())


def from_matrix(
    matrix: Any, options: ReadOptions, names: list[str] | None = None, path: str | None = None
) -> Cells:
    if names_numbers(options.na):
        matrix = matrix if isinstance(matrix, np.ndarray) else matrix.tocsr()
        matrix = matrix.astype(np.float64 if matrix.dtype.kind != "f" else matrix.dtype)
        values = matrix if isinstance(matrix, np.ndarray) else matrix.data
        values[missing_numbers(values, options.na)] = np.nan
    return Cells(names, matrix=matrix, origin=Origin(path))


def from_arrays(
    names: list[str] | None,
    arrays: list[Array],
    options: ReadOptions,
    origin: Origin,
    **more: Any,
) -> Cells:
    """Cells under the decimal mark that the options give or their text shows."""
    check_names(names, origin.path)
    delimiter = more["dialect"].delimiter if more.get("dialect") else None
    texts = (_marked_texts(array) for array in arrays if array.dtype == object)
    decimal = options.decimal or spelling.find_decimal_mark(texts, delimiter)
    return Cells(names, arrays, origin=replace(origin, decimal=decimal, na=options.na), **more)


def check_names(names: list[str] | None, path: str | None) -> None:
    for name, count in Counter(names or ()).most_common(1):
        if count > 1:
            error = FileError if path else InvalidValueError
            raise error(f"{path or 'the data'} has two columns named {name!r}; rename one")


def _marked_texts(array: Array) -> Iterator[str]:
    cells = array.tolist()
    try:
        joined = "".join(cells)
    except TypeError:
        cells = [cell for cell in cells if isinstance(cell, str)]
        joined = "".join(cells)
    return map(str.strip, cells if "," in joined or "." in joined else ())


def _as_rows(data: Any) -> Array:
    try:
        rows = np.asanyarray(data) if isinstance(data, np.memmap) else np.asarray(data)
        if rows.dtype.kind in "OUS":
            rows = np.array(data, object)
    except ValueError as error:
        raise InvalidValueError(f"data must be a table with equally long rows: {error}") from None
    if rows.ndim not in (1, 2) or rows.dtype.kind not in "biufO":
        raise InvalidValueError(
            f"data must have one example a row, not be {rows.dtype} of shape {rows.shape}"
        )
    return rows[:, None] if rows.ndim == 1 else rows


def _as_array(values: Any) -> Array:
    if isinstance(values, np.ndarray) and values.dtype.kind in "biufO":
        return values
    values = values.tolist() if hasattr(values, "tolist") else list(values)
    if len({type(value) for value in values}) == 1 and isinstance(values[0], int | float):
        return np.array(values)
    return np.fromiter(values, object, len(values))


def _filled(column: Column, fills: Array) -> Array:
    """The column's cells with its gaps taken from `fills`, in a wider dtype only if need be."""
    rows = np.flatnonzero(column.missing)
    pairs = [(row, fills[row]) for row in rows if spelling.as_text(fills[row])]
    if not pairs:
        return column.cells
    rows, values = np.array([row for row, _ in pairs]), [value for _, value in pairs]
    # A label takes the type and the spelling that it has in the column's other rows.
    known = column.spellings()
    if any(isinstance(cell, bool | np.bool_) for cell in known.values()):
        known = {"true": True, "false": False, "1": True, "0": False} | known
        values = [known.get(spelling.as_text(value), value) for value in values]
    values = [known.get(value, value) if isinstance(value, str) else value for value in values]
    cells = column.cells.copy()
    if cells.dtype != object:
        try:
            numbers = np.array(values, np.float64)
        except ValueError:
            cells = cells.astype(object)
        else:
            is_whole = (numbers == np.rint(numbers)).all()
            if cells.dtype.kind != "f":
                cells = cells.astype(np.int64 if is_whole else np.float64)
            values = numbers.tolist()
    cells[rows] = values
    return cells
