"""Tables of numbers, which stay out of memory if they come from a large memory map."""

import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import FileError
from pgmbm.ir.rows import chunks, row_chunks

_LARGE_BYTES = 2**26


@dataclass(frozen=True, eq=False)
class Table:
    """(rows, columns) values and their header, if any. It serves wherever a DataFrame does."""

    #: A CSR array if the file is sparse.
    values: Array
    columns: list[str] | None = None

    def __len__(self) -> int:
        return self.values.shape[0]

    def __getitem__(self, key: Any) -> Array:
        return self.values[key]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if hasattr(self.values, "toarray"):
            return np.asarray(self.values.toarray(), dtype)
        return np.array(self.values, dtype, copy=copy)


@dataclass(frozen=True, eq=False)
class Encoded(Table):
    """Rows that are in the units' own values already, and are not to be encoded again."""

    #: What each row's log-probability gains in the user's own scale.
    log_factor: Array = field(kw_only=True)
    #: How many of each row's cells held a value that the model has no state for.
    n_unseen: Array = field(kw_only=True)


def take_rows(table: Table, rows: Any) -> Table:
    """A slice, a mask or indices. Sparse rows stay sparse."""
    part = replace(table, values=taken(table.values, rows))
    if isinstance(part, Encoded):
        return replace(part, log_factor=part.log_factor[rows], n_unseen=part.n_unseen[rows])
    return part


def stacked_rows(tables: Sequence[Table]) -> Table:
    """Of dense tables with the same columns."""
    parts = ["values", *["log_factor", "n_unseen"] * isinstance(tables[0], Encoded)]
    joined: dict[str, Any] = {p: stacked([getattr(t, p) for t in tables]) for p in parts}
    return replace(tables[0], **joined)


def log_factor_of(rows: Any) -> Array:
    return rows.log_factor if isinstance(rows, Encoded) else np.zeros(1)


def values_of(rows: Any) -> Any:
    return rows.values if isinstance(rows, Encoded) else rows


def taken(values: Any, rows: slice | Array) -> Any:
    """`values[rows]`, for an array or a CSR matrix."""
    if isinstance(rows, slice) or not _is_large_map(values):
        return values[rows]
    numbers = np.arange(len(values))[rows]
    parts = (values[numbers[some]] for some in row_chunks(len(numbers), values.shape[1]))
    return _on_disk(parts, len(numbers)) if len(numbers) else values[:0]


def converted(values: Array, function: Callable[[Array], Array]) -> Array:
    """`function` takes a few rows at a time, in order, to as many of the same width."""
    if _is_large_map(values):
        return _on_disk(map(function, chunks(values)), len(values))
    found = np.empty(values.shape, function(values[:0]).dtype)
    for some in row_chunks(*values.shape):
        found[some] = function(values[some])
    return found


def stacked(arrays: Sequence[Array]) -> Array:
    if not any(map(_is_large_map, arrays)):
        return np.concatenate(arrays)
    dtype = np.result_type(*arrays)
    parts = (chunk.astype(dtype, copy=False) for array in arrays for chunk in chunks(array))
    return _on_disk(parts, sum(map(len, arrays)))


def _is_large_map(values: Any) -> bool:
    return isinstance(values, np.memmap) and values.nbytes > _LARGE_BYTES


def _on_disk(parts: Iterable[Array], n_rows: int) -> Array:
    """The file has no name, and goes with the array."""
    # Written before it is mapped: a full disk is then an error, not a signal that ends the process.
    try:
        with tempfile.TemporaryFile() as file:
            for part in parts:
                file.write(np.ascontiguousarray(part).data)
            file.flush()
            return np.memmap(file, part.dtype, "r", shape=(n_rows, part.shape[1]))
    except OSError as error:
        raise FileError(
            f"cannot keep a copy of the mapped rows in {tempfile.gettempdir()}: "
            f"{error.strerror}; set TMPDIR to a folder with more room"
        ) from None
