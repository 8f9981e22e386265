"""Arrays, sparse matrices, DataFrames and tables, as rows of numbers in the order of units."""

from collections import Counter
from os import PathLike
from typing import Any

import numpy as np

from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.rows import LazyRows, Rows, sparse_rows
from pgmbm.ir.units import Units


def as_streamed(columns: Units, data: Any, adjective: str) -> Rows:
    """Numeric (rows, len(columns)). A DataFrame, or one row of it, is matched by name."""
    if isinstance(data, str | PathLike):
        raise InvalidValueError(f"data must be a table of numbers, not the name {str(data)!r}")
    if getattr(data, "columns", None) is not None:
        data = _match_by_name(columns, data)
    elif is_series(data):
        data = _match_by_name(columns, data.to_frame().T)
    elif _is_sparse(getattr(data, "values", None)):
        data = data.values
    rows = data if isinstance(data, LazyRows) else _numbers(data)
    if rows.shape[1] != len(columns):
        units = f"{len(columns)} {adjective} units".replace("  ", " ")
        raise InvalidValueError(f"the data has {rows.shape[1]} columns, but the model has {units}")
    return rows


def _numbers(data: Any) -> Rows:
    if np.ma.isMaskedArray(data) and np.ma.is_masked(data):
        data = np.where(data.mask, np.nan, data.data)
    try:
        rows = data if _is_sparse(data) else np.asarray(data)
        if rows.dtype.kind not in "biufc":
            rows = rows.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise InvalidValueError(f"data must be a table of numbers: {error}") from None
    if rows.dtype.kind == "c" or rows.ndim not in (1, 2):
        raise InvalidValueError(
            f"data must be real, with one example a row, not {rows.dtype} of shape {rows.shape}"
        )
    if _is_sparse(rows):
        return sparse_rows(rows.reshape(1, -1) if rows.ndim == 1 else rows)
    return np.atleast_2d(rows.view(np.uint8) if rows.dtype == bool else rows)


def _match_by_name(columns: Units, frame: Any) -> Any:
    names = list(frame.columns)
    # Headers read from text are strings, whatever the labels are.
    position: dict[Any, int] = {str(name): i for i, name in enumerate(names)}
    position |= {name: i for i, name in enumerate(names)}
    found = [position.get(label, position.get(str(label))) for label in columns.labels]
    if None not in found:
        counts = Counter(names)
        if repeated := {names[i] for i in found if i is not None and counts[names[i]] > 1}:
            raise InvalidValueError(f"the data has two columns named {repeated.pop()!r}")
        if found == list(range(len(names))):
            return _values(frame)
        return _values(frame.iloc[:, found] if hasattr(frame, "iloc") else frame[:, found])
    has_own_names = any(columns.groups[group].labels for group in np.unique(columns.group))
    if not has_own_names and set(found) == {None}:
        return _values(frame)  # v[0], v[1], ... are positions, not names
    if names == list(range(len(names))):
        return _values(frame)
    absent = columns.labels[found.index(None)]
    raise InvalidValueError(f"the data has no column named {absent!r}; it has {names[:12]}")


def _is_sparse(data: Any) -> bool:
    return hasattr(type(data), "tocsr")


def _values(frame: Any) -> Any:
    """The missing value of pandas' nullable types becomes NaN."""
    if _is_sparse(frame):
        return frame
    if not hasattr(frame, "iloc") and _is_sparse(getattr(frame, "values", None)):
        return frame.values
    values = np.asarray(frame)
    if values.dtype == object and hasattr(frame, "isna"):
        return np.where(frame.isna(), np.nan, values)
    return values


def is_series(data: Any) -> bool:
    return hasattr(data, "to_frame") and hasattr(data, "iloc")
