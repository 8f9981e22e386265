"""Arrays, sparse matrices, DataFrames and tables, as rows of numbers in the order of units."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

import numpy as np

from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.names import is_named, places_by_name
from pgmbm.ir.rows import LazyRows, Rows, device_rows, is_on_card, sparse_rows
from pgmbm.ir.units import Units


def as_streamed(columns: Units, data: Any, adjective: str) -> Rows:
    """Numeric (rows, len(columns)). A DataFrame, or one row of it, is matched by name."""
    if isinstance(data, str | PathLike):
        raise InvalidValueError(f"data must be a table of numbers, not the name {str(data)!r}")
    data = as_frame(data)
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


def as_frame(data: Any) -> Any:
    """Named columns of any kind as a pandas DataFrame. Other data is left alone.

    These are polars' and Arrow's tables, records, and a mapping of columns or of one row's values.
    """
    is_mapping = isinstance(data, Mapping) and not _is_sparse(data)  # DOK is a dict
    if isinstance(data, list | tuple):
        is_records = bool(data) and all(isinstance(row, Mapping) for row in data)
    else:
        is_records = isinstance(data, np.ndarray) and data.dtype.names is not None
    if not (is_mapping or is_records or is_foreign_frame(data)):
        return data
    import narwhals.stable.v2 as nw
    import pandas as pd
    import pyarrow as pa

    try:
        if is_mapping or is_records:
            is_one_row = is_mapping and not any(map(np.ndim, data.values()))
            return pd.DataFrame([data] if is_one_row else data)
        found = nw.from_native(data, pass_through=True)
        found = found.collect() if isinstance(found, nw.LazyFrame) else found
        table = found.to_arrow() if isinstance(found, nw.DataFrame) else pa.table(data)
        # Arrow's own types keep whole numbers whole beside a gap. Dictionaries are categories.
        return table.to_pandas(
            types_mapper=lambda kind: None if pa.types.is_dictionary(kind) else pd.ArrowDtype(kind)
        )
    except ValueError as error:
        raise InvalidValueError(f"the data's columns do not make a table: {error}") from None


def is_foreign_frame(data: Any) -> bool:
    """Whether it is a table of another library than pandas."""
    return hasattr(type(data), "schema")


def _numbers(data: Any) -> Rows:
    if np.ma.isMaskedArray(data) and np.ma.is_masked(data):
        data = np.where(data.mask, np.nan, data.data)
    try:
        if is_on_card(data):
            if data.ndim == 2 and (on_card := device_rows(data)).dtype.kind in "iuf":
                return on_card
            data = np.from_dlpack(data, device="cpu", copy=True)
        rows = data if _is_sparse(data) else np.asarray(data)
        if rows.dtype.kind not in "biufc":
            rows = rows.astype(np.float64)
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        raise InvalidValueError(f"data must be a table of numbers: {error}") from None
    if rows.dtype.kind == "c" or rows.ndim not in (1, 2):
        raise InvalidValueError(
            f"data must be real, with one example a row, not {rows.dtype} of shape {rows.shape}"
        )
    if _is_sparse(rows):
        return sparse_rows(rows.reshape(1, -1) if rows.ndim == 1 else rows)
    return np.atleast_2d(rows.view(np.uint8) if rows.dtype == bool else rows)


def _match_by_name(columns: Units, frame: Any) -> Any:
    places = places_by_name(columns, frame.columns, has_names=is_named(columns))
    if places is None or places == list(range(len(frame.columns))):
        return _values(frame)
    return _values(frame.iloc[:, places] if hasattr(frame, "iloc") else frame[:, places])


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
