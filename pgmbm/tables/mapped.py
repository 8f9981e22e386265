"""Arrays made from a large memory map go to a temporary file, so that they stay out of memory."""

import tempfile
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import FileError
from pgmbm.ir.rows import chunks, row_chunks

_LARGE_BYTES = 2**26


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
