"""Cells from a data frame or a Parquet file, and back."""

import json
import re
import warnings
from contextlib import suppress
from typing import IO, Any

import numpy as np

from pgmbm.io import limits
from pgmbm.io.spelling import as_text
from pgmbm.ir.arguments import Array
from pgmbm.ir.data import as_frame
from pgmbm.ir.errors import FileError, InvalidValueError, PgmbmError
from pgmbm.tables.cells import Cells, from_arrays
from pgmbm.tables.column import Origin
from pgmbm.tables.read_options import ReadOptions

#: Digits that a number would lose: a leading zero or plus, or more than a double holds.
_CODE = re.compile(r"-?0\d|\+\d|-?\d{16,}$")


def from_frame(frame: Any, options: ReadOptions, path: str | None = None) -> Cells:
    """A Series is one column. pandas' default labels 0, 1, 2, ... are no header."""
    frame = frame.to_frame() if frame.ndim == 1 else frame
    arrays, categories = [], {}
    for position, (label, series) in enumerate(frame.items()):
        if (kind := series.dtype.kind) == "c":
            raise InvalidValueError(f"column {label!r} holds complex numbers")
        if kind == "f" or (kind in "biu" and not series.hasnans):
            own = getattr(series.dtype, "numpy_dtype", None)
            arrays.append(
                series.to_numpy(own, na_value=np.nan) if kind == "f" else series.to_numpy(own)
            )
        else:
            cells = series.astype(object).to_numpy(copy=True)
            cells[series.isna().to_numpy()] = None
            arrays.append(cells)
        if series.dtype.name == "category":
            categories[position] = list(map(as_text, series.cat.categories))
    labels = list(frame.columns)
    names = None if labels == list(range(len(labels))) else list(map(as_text, labels))
    ordered = frozenset(position for position in categories if frame.dtypes.iloc[position].ordered)
    more = {"categories": categories, "ordered": ordered, "frame": frame}
    return from_arrays(names, arrays, options, Origin(path), **more)


def to_frame(cells: Cells) -> Any:
    """A copy of the frame that the cells came from, if any, in which only filled columns differ."""
    import pandas as pd

    source = pd.DataFrame(index=range(len(cells))) if cells.frame is None else cells.frame
    series = [own.reset_index(drop=True) for _, own in source.items()]
    for position in range(cells.shape[1]):
        if position >= source.shape[1]:
            values = typed(cells, position)
            series.append(pd.Series(values if values.dtype != object else values.tolist()))
        elif position in cells.changed:
            series[position] = _like(cells.arrays[position], source.dtypes.iloc[position])
    frame = pd.DataFrame(dict(enumerate(series)), index=range(len(cells)))
    labels = [*source.columns, *(cells.names or range(len(series)))[source.shape[1] :]]
    frame.columns = source.columns if len(labels) == source.shape[1] else labels
    frame.index = source.index if cells.row_names is None else cells.row_names[1].tolist()
    return frame


def _like(values: Array, dtype: Any) -> Any:
    """The cells under the column's old dtype if that changes none, or else one of its kind."""
    import pandas as pd

    series = pd.Series(values, dtype=values.dtype)
    if dtype.name == "category":
        spelt = {as_text(level): level for level in dtype.categories}
        series = pd.Series([spelt.get(as_text(value), value) for value in values], dtype=object)
        new = [value for value in series.dropna().unique() if as_text(value) not in spelt]
        return series.astype(
            pd.CategoricalDtype([*dtype.categories, *new], dtype.ordered) if new else dtype
        )
    if isinstance(dtype, np.dtype) and dtype.kind not in "mM":
        return series
    with suppress(TypeError, ValueError, OverflowError, NotImplementedError):
        cast = series.astype(dtype)  # which may round, or make a number of a code, unasked
        pairs = zip(cast.dropna().tolist(), series.dropna().tolist(), strict=True)
        if all(new == old or as_text(new) == as_text(old) for new, old in pairs):
            return cast
    is_arrow = isinstance(dtype, pd.ArrowDtype)
    if all(isinstance(cell, int | float | np.number | np.bool_) for cell in series.dropna()):
        return series.astype(float).astype("double[pyarrow]" if is_arrow else "Float64")
    return series.convert_dtypes(dtype_backend="pyarrow" if is_arrow else "numpy_nullable")


def to_arrow(cells: Cells) -> Any:
    """A column that mixes words with other cells becomes text."""
    import pyarrow

    frame = to_frame(cells)
    for position, dtype in enumerate(frame.dtypes):
        if dtype.name in ("object", "category"):
            try:
                pyarrow.array(frame.iloc[:, position], from_pandas=True)
            except (pyarrow.ArrowException, OverflowError):
                frame.isetitem(position, _texts(cells.column(position).cells))
    return pyarrow.Table.from_pandas(frame, nthreads=1)


def typed(cells: Cells, position: int) -> Array:
    """A column for a format that has types. Text becomes numbers only if that loses nothing."""
    column = cells.column(position)
    if column.cells.dtype != object or not cells.is_text:
        return column.cells
    texts = _texts(column.cells)
    with suppress(PgmbmError):
        if column.is_numeric and not any(map(_CODE.match, column.levels)):
            values, mark = column.numbers(), cells.origin.decimal or "."
            # 1.10, 12E4 and NA may be a version, a part's number and somebody's initials.
            if position in cells.measured or all(
                not isinstance(cell, str) or cell == as_text(value).replace(".", mark)
                for cell, value in zip(column.cells, values.tolist(), strict=True)
            ):
                is_whole = (np.abs(values) < 2.0**53).all() and (values == np.rint(values)).all()
                return values.astype(np.int64) if is_whole else values
    return texts


def _texts(cells: Array) -> Array:
    return np.array([(c if isinstance(c, str) else as_text(c)) or None for c in cells], object)


def read_parquet(path: object, content: bytes, options: ReadOptions, limit: int) -> Cells:
    """An index that pandas stored is a column if it has a name, and else names the rows."""
    import pyarrow
    from pyarrow import parquet

    with limits.parsing(path, "a Parquet file"), warnings.catch_warnings(action="ignore"):
        file = parquet.ParquetFile(pyarrow.BufferReader(content))
        about, schema = file.metadata, file.schema_arrow
        limits.check_columns(path, about.num_columns)
        groups = [about.row_group(i) for i in range(about.num_row_groups)]
        n_rows = max(about.num_rows, sum(group.num_rows for group in groups))
        limits.check_inflation(path, sum(group.total_byte_size for group in groups), limit)
        # A run of equal values takes a few bytes however long it is, compressed or not.
        if n_rows * about.num_columns > limit:
            raise FileError(
                f"{path} declares {n_rows * about.num_columns:,} cells; the limit for a file of "
                f"its size is {limit:,}. If it is sound, save it as .npy or as a sparse .npz"
            )
        for field in schema:
            if pyarrow.types.is_nested(field.type):
                raise FileError(
                    f"{path}: column {field.name!r} holds {field.type}, not single values"
                )
        # As dictionaries, or a long text that many rows share would be copied for each.
        texts = [field.name for field in schema if _is_text(field.type)]
        file = parquet.ParquetFile(pyarrow.BufferReader(content), read_dictionary=texts)
        table = file.read(use_threads=False)
        table.validate(full=True)
        frame = as_frame(table)
        if any(name is not None for name in frame.index.names):
            frame = frame.reset_index()
        for name in frame.select_dtypes("category").columns:
            if str(name) in texts:
                frame[name] = frame[name].astype(object)
        if 0 in frame.shape:
            raise FileError(f"{path} has no rows")
        return from_frame(frame, options, str(path))


def _is_text(kind: Any) -> bool:
    return str(kind) in ("string", "large_string", "binary", "large_binary")


def write_parquet(file: IO[bytes], cells: Cells) -> None:
    from pyarrow import parquet

    with warnings.catch_warnings(action="ignore"):
        table = to_arrow(cells)
    # Arrow's dtypes were only our means of keeping each type; pandas is to choose its own.
    about = table.schema.pandas_metadata
    for column in about["columns"]:
        if column["numpy_type"].endswith("[pyarrow]"):
            column["numpy_type"] = "object"
    parquet.write_table(table.replace_schema_metadata({"pandas": json.dumps(about)}), file)
