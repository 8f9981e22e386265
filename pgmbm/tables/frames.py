"""Cells from a DataFrame, and back."""

import re
from contextlib import suppress
from typing import Any

import numpy as np

from pgmbm.io import spelling
from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import InvalidValueError, PgmbmError
from pgmbm.tables.cells import Cells, from_arrays
from pgmbm.tables.column import Column, Origin
from pgmbm.tables.read_options import ReadOptions

#: Digits that a number would lose: a leading zero or plus, or more than a double holds.
_CODE = re.compile(r"-?0\d|\+\d|-?\d{16,}$")


def from_frame(frame: Any, options: ReadOptions, path: str | None = None) -> Cells:
    """A Series is one column. pandas' default labels 0, 1, 2, ... are no header."""
    frame = frame.to_frame() if frame.ndim == 1 else frame
    arrays, categories = [], {}
    for position, (label, series) in enumerate(frame.items()):
        kind = series.dtype.kind if isinstance(series.dtype, np.dtype) else "O"
        if kind == "c":
            raise InvalidValueError(f"column {label!r} holds complex numbers")
        if kind in "biuf":
            arrays.append(series.to_numpy())
        else:
            cells = series.astype(object).to_numpy(copy=True)
            cells[series.isna().to_numpy()] = None
            arrays.append(cells)
        if series.dtype.name == "category":
            categories[position] = [spelling.as_text(level) for level in series.cat.categories]
    labels = list(frame.columns)
    names = None if labels == list(range(len(labels))) else list(map(spelling.as_text, labels))
    return from_arrays(names, arrays, options, Origin(path), categories=categories, frame=frame)


def to_frame(cells: Cells) -> Any:
    import pandas as pd

    source = cells.frame
    labels: list[Any] = list(cells.names or range(cells.shape[1]))
    index = pd.RangeIndex(len(cells)) if source is None else source.index
    if cells.row_names is not None:
        index = pd.Index(cells.row_names[1].tolist())
    series = []
    for column in cells.columns():
        if source is not None and column.position < source.shape[1]:
            labels[column.position] = source.columns[column.position]
            series.append(_like(column.cells, source.dtypes.iloc[column.position]))
        else:
            values = typed(column, cells.is_text)
            series.append(pd.Series(values if values.dtype != object else values.tolist()))
    frame = pd.DataFrame(dict(enumerate(series)), index=pd.RangeIndex(len(cells)))
    frame.index = index
    frame.columns = (
        source.columns if source is not None and len(labels) == source.shape[1] else labels
    )
    return frame


def _like(values: Array, dtype: Any) -> Any:
    """The cells under the column's old dtype, if that changes none of them."""
    import pandas as pd

    series = pd.Series(values, dtype=values.dtype)
    if dtype.name == "category":
        known = set(dtype.categories)
        spelt = {spelling.as_text(level): level for level in known}
        series = series.map(lambda value: spelt.get(value, value))
        new = [value for value in series.dropna().unique() if value not in known]
        dtype = pd.CategoricalDtype([*dtype.categories, *new], dtype.ordered) if new else dtype
    if not isinstance(dtype, np.dtype) or dtype.kind in "mM":
        with suppress(TypeError, ValueError, OverflowError):
            return series.astype(dtype)
        if dtype.kind in "iu":  # a mean was filled in
            return series.astype("Float64")
    return series


def typed(column: Column, is_text: bool) -> Array:
    """The cells for a format that has types: numbers as numbers, and codes and words as text."""
    cells = column.cells
    if cells.dtype != object or not is_text:
        return cells
    with suppress(PgmbmError):
        if column.is_numeric and not any(map(_CODE.match, column.levels)):
            values = column.numbers()
            is_whole = (np.abs(values) < 2.0**53).all() and (values == np.rint(values)).all()
            return values.astype(np.int64) if is_whole else values
    texts = [cell if isinstance(cell, str) else spelling.as_text(cell) for cell in cells]
    # NA among words may be Namibia, or a person's initials, in a column that nothing fills.
    return np.array([text if text.strip() else None for text in texts], object)
