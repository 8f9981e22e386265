"""Parquet files, through pyarrow."""

import json
import warnings
from typing import IO, Any

import pyarrow
from pyarrow import parquet

from pgmbm.io import limits
from pgmbm.ir.containers import as_frame
from pgmbm.ir.errors import FileError
from pgmbm.tables.cells import Cells
from pgmbm.tables.frames import from_frame, to_arrow
from pgmbm.tables.read_options import ReadOptions


def read_parquet(path: object, content: bytes, options: ReadOptions, limit: int) -> Cells:
    """An index that pandas stored is a column if it has a name, and else names the rows."""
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
    with warnings.catch_warnings(action="ignore"):
        table = to_arrow(cells)
    # Arrow's dtypes were only our means of keeping each type; pandas is to choose its own.
    about = table.schema.pandas_metadata
    for column in about["columns"]:
        if column["numpy_type"].endswith("[pyarrow]"):
            column["numpy_type"] = "object"
    parquet.write_table(table.replace_schema_metadata({"pandas": json.dumps(about)}), file)
