"""Data that is made dense only a few rows at a time, so memory does not grow with its length."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import BudgetError

FEWER_ROWS = "give it a slice of the rows at a time"


@cache
def total_bytes() -> float:
    """The machine's memory, or a container's share of it. Infinite if the system does not say."""
    found = [math.inf]
    with suppress(AttributeError, ValueError, OSError):
        found.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(ValueError, OSError):
        found.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(size for size in found if size > 0)


def require_room(what: str, shape: tuple[int, ...], bytes_each: int, remedy: str) -> None:
    """`bytes_each` counts the working copies of a value too."""
    if (needed := math.prod(shape) * bytes_each) > total_bytes():
        raise BudgetError(
            f"{what} needs {needed / 1e9:,.1f} GB for {' x '.join(f'{n:,}' for n in shape)} "
            f"values, and this machine has {total_bytes() / 1e9:,.1f} GB; {remedy}"
        )


#: A selection from an array of at most this many cells is copied, and from a larger one is lazy.
SMALL_CELLS = 2**21
#: The entries of the temporaries for one chunk of rows, which bound the working memory.
CHUNK_ENTRIES = 2**21
_DLPACK_CUDA = 2


def row_chunks(n_rows: int, entries_per_row: int) -> Iterator[slice]:
    """Slices of rows, short enough that temporaries of this width stay small."""
    step = max(1, CHUNK_ENTRIES // max(1, entries_per_row))
    return (slice(start, min(start + step, n_rows)) for start in range(0, n_rows, step))


@dataclass(frozen=True, eq=False)
class LazyRows:
    """Indexed by a slice or by row numbers, it gives those rows as an array."""

    n_rows: int
    fetch: Callable[[Any], Array]

    def __len__(self) -> int:
        return self.n_rows

    def __getitem__(self, rows: slice | Array) -> Array:
        return self.fetch(rows)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        require_room("making these rows dense", self.shape, self.dtype.itemsize, FEWER_ROWS)
        return np.asarray(self[:], dtype)

    @property
    def shape(self) -> tuple[int, int]:
        return self.n_rows, self[:0].shape[1]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self[:0].dtype


@dataclass(frozen=True, eq=False)
class SparseRows(LazyRows):
    """Rows of a sparse matrix. Code that can skip zeros reads `entries`, whatever the width."""

    #: CSR, with sorted columns and no entry twice.
    matrix: Any

    def entries(self) -> Iterator[tuple[int, Array, Array]]:
        """Runs of stored entries, row by row: the first one's number, the columns, the values."""
        for some in row_chunks(self.matrix.nnz, 4):
            yield some.start, self.matrix.indices[some], self.matrix.data[some]

    def rows_of(self, first: int, count: int) -> Array:
        """The row of each entry in a run."""
        starts = self.matrix.indptr
        low, high = np.searchsorted(starts, [first, first + count - 1], side="right") - 1
        lengths = np.diff(starts[low : high + 2].clip(first, first + count))
        return np.repeat(np.arange(low, high + 1), lengths)


@dataclass(frozen=True, eq=False)
class DeviceRows(LazyRows):
    """Rows in GPU memory, which kernels read in place. Indexing copies them to the host."""

    #: Any array with DLPack, such as CuPy's or torch's.
    array: Any


@dataclass(frozen=True, eq=False)
class TakenRows(LazyRows):
    """Some of the rows of `source`."""

    source: "Rows"
    numbers: Array


@dataclass(frozen=True, eq=False)
class MappedRows(LazyRows):
    """A function of the rows of `source`."""

    source: "Rows"
    function: Callable[[Array], Array]


Rows: TypeAlias = Array | LazyRows


def sparse_rows(matrix: Any) -> SparseRows:
    """For any of scipy's sparse containers, holding real numbers."""
    matrix = matrix.tocsr()
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    parts = (matrix.data[some] for some in row_chunks(matrix.nnz, 8))
    # Bytes make dense rows an eighth the size, and kernels read them as they are.
    is_bytes = all(((part >= 0) & (part <= 255) & (part == np.rint(part))).all() for part in parts)
    dtype = np.uint8 if is_bytes else matrix.dtype
    return SparseRows(matrix.shape[0], partial(_dense_rows, matrix, dtype), matrix)


def _dense_rows(matrix: Any, dtype: Any, rows: slice | Array) -> Array:
    return matrix[rows].astype(dtype, copy=False).toarray()


def is_on_card(data: Any) -> bool:
    return hasattr(data, "__dlpack_device__") and data.__dlpack_device__()[0] == _DLPACK_CUDA


def device_rows(array: Any) -> DeviceRows:
    """For a two-dimensional array that `is_on_card`."""

    def fetch(rows: slice | Array) -> Array:
        found = np.from_dlpack(array[rows], device="cpu", copy=True)
        return found.view(np.uint8) if found.dtype == bool else found

    return DeviceRows(len(array), fetch, array)


def take(rows: Rows, numbers: Array) -> Rows:
    """The rows with these numbers, which ascend."""
    if len(numbers) == len(rows):
        return rows
    if is_small(rows):
        return rows[numbers]
    return TakenRows(len(numbers), lambda some: rows[numbers[some]], rows, numbers)


def mapped(rows: Rows, function: Callable[[Array], Array]) -> Rows:
    """`function` takes any number of rows to as many."""
    if is_small(rows):
        return function(rows[:])
    return MappedRows(len(rows), lambda some: function(rows[some]), rows, function)


def columns_of(rows: Rows, mask: Array) -> Rows:
    return rows if mask.all() else mapped(rows, lambda some: some.compress(mask, axis=1))


def is_small(rows: Rows) -> bool:
    return isinstance(rows, np.ndarray) and rows.size <= SMALL_CELLS


def chunks(rows: Rows) -> Iterator[Array]:
    return (rows[some] for some in row_chunks(*rows.shape))


def cached_chunks(rows: Rows) -> Iterator[tuple[slice, Array]]:
    """Many rows are fetched at once, and then given in parts that stay in the cache."""
    width = rows.shape[1]
    for many in row_chunks(len(rows), width):
        fetched = np.asarray(rows[many])
        for few in row_chunks(len(fetched), 16 * width):
            yield slice(many.start + few.start, many.start + few.stop), fetched[few]


def count_missing(rows: Rows) -> Array:
    """The NaN cells of each column."""
    counts = np.zeros(rows.shape[1], np.int64)
    if rows.dtype.kind != "f":
        return counts
    if isinstance(rows, SparseRows):
        for _, columns, values in rows.entries():
            np.add.at(counts, columns[np.isnan(values)], 1)
        return counts
    for chunk in chunks(rows):
        if np.isnan(chunk.min(initial=0)):
            counts += np.isnan(chunk).sum(axis=0)
    return counts


def has_missing(rows: Rows) -> bool:
    return bool(count_missing(rows).any())
