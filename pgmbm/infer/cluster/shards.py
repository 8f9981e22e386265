"""Dealing rows out to parts, and getting each part's rows to the worker that trains on them."""

import mmap
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from pgmbm.io.documents import digest
from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import FileError, InvalidValueError
from pgmbm.ir.rows import (
    LazyRows,
    MappedRows,
    Rows,
    SparseRows,
    TakenRows,
    is_small,
    mapped,
    sparse_rows,
    take,
)

#: Can be pickled, and gives the rows wherever it is called.
Shard: TypeAlias = Callable[[], Rows]
_STRETCHES = 64
_ROWS_COMPARED = 64


def owners(n_rows: int, n_parts: int) -> Array:
    """Each row's part. Part p has as many rows as there are numbers that leave p over.

    It takes a run of rows from each stretch of the data. So it sees all of data that is sorted,
    and yet reads long runs of a file. Runs are shuffled, or data with a period could defeat that.
    """
    found, rng = np.arange(n_rows) % n_parts, np.random.default_rng(0)
    for stretch in np.array_split(found, min(_STRETCHES, n_rows // n_parts)):
        stretch[:] = stretch[np.argsort(rng.permutation(n_parts)[stretch])]
    return found


def shard(rows: Rows, numbers: Array) -> Shard:
    """The rows with these numbers, which ascend: where they are stored, if they are."""
    if isinstance(rows, TakenRows):
        return shard(rows.source, rows.numbers[numbers])
    if isinstance(rows, MappedRows):
        return partial(_mapped, shard(rows.source, numbers), rows.function)
    if isinstance(rows, DaskRows):
        return _InDask(rows.array[numbers])
    if isinstance(rows, np.ndarray) and not is_small(rows) and (file := _file_of(rows)):
        return partial(file.read, numbers, digest(rows[_some_of(numbers)]))
    return _InMemory(rows, numbers)


def _mapped(source: Shard, function: Callable[[Array], Array]) -> Rows:
    return mapped(source(), function)


@dataclass(frozen=True)
class _InMemory:
    """The rows are copied only to be sent."""

    rows: Rows
    numbers: Array

    def __call__(self) -> Rows:
        return take(self.rows, self.numbers)

    def __reduce__(self) -> tuple[Any, ...]:
        if isinstance(self.rows, SparseRows):
            return partial, (sparse_rows, self.rows.matrix[self.numbers])
        return partial, (np.asarray, self.rows[self.numbers])


@dataclass(frozen=True)
class _InDask:
    array: Any

    def __call__(self) -> Rows:
        return _computed(self.array)

    def __reduce__(self) -> tuple[Any, ...]:
        return _arriving, (pickle.dumps(self.array),)


def _arriving(pickled: bytes) -> _InDask:
    """A Dask worker's event loop imports dask.array to read the graphs of such an array.

    Should a task be importing it at that moment, the loop's import can fail, and the worker then
    closes for good. So the loop goes first.
    """

    async def load() -> None:
        import_module("dask.array")

    if (distributed := sys.modules.get("distributed")) is not None:
        with suppress(ValueError):  # this is no Dask worker
            distributed.utils.sync(distributed.get_worker().loop, load)
    return _InDask(pickle.loads(pickled))


@dataclass(frozen=True)
class _File:
    """Where in a file an array lies."""

    path: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]

    def read(self, numbers: Array, expected: str) -> Rows:
        remedy = "give every worker the file at that path, or load it into memory to have it sent"
        try:
            content = np.memmap(self.path, mode="r")
            rows = np.ndarray(self.shape, self.dtype, content, self.offset, self.strides)
        except OSError as error:
            raise FileError(
                f"a worker cannot read {self.path}: {error.strerror}; {remedy}"
            ) from None
        except (TypeError, ValueError):  # it is too short
            rows = None
        if rows is None or digest(rows[_some_of(numbers)]) != expected:
            raise FileError(f"a worker finds other rows in {self.path} than were given; {remedy}")
        return take(rows, numbers)


def _some_of(numbers: Array) -> Array:
    return numbers[:: max(1, len(numbers) // _ROWS_COMPARED)]


def _file_of(rows: Array) -> _File | None:
    """None unless it is a view of a named file, with no changes of its own."""
    whole: Any = rows
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    if not (isinstance(whole, np.memmap) and isinstance(whole.base, mmap.mmap)):
        return None
    if whole.mode == "c" or whole.filename is None or not Path(whole.filename).is_file():
        return None
    offset = whole.offset + rows.ctypes.data - whole.ctypes.data
    return _File(str(whole.filename), offset, rows.shape, rows.strides, rows.dtype)


@dataclass(frozen=True, eq=False)
class DaskRows(LazyRows):
    """Read in order, it computes each block of rows once, and holds one at a time."""

    array: Any


def unloaded(data: Any) -> Any:
    """A Dask array as `DaskRows`. Other data is left alone."""
    module = sys.modules.get("dask.array")
    if module is None or not isinstance(data, module.Array):
        return data
    if data.ndim != 2 or data.dtype.kind not in "biuf":
        raise InvalidValueError(
            f"data must be real, with one example a row, not {data.dtype} of shape {data.shape}"
        )
    if np.isnan(data.shape).any():
        raise InvalidValueError("the Dask array's size is unknown; call its compute_chunk_sizes()")
    array = data.astype(np.uint8) if data.dtype == bool else data
    starts = np.cumsum([0, *array.chunks[0]])
    block = lru_cache(1)(lambda number: _computed(array.blocks[number]))

    def fetch(some: slice | Array) -> Array:
        numbers = np.arange(*some.indices(len(array))) if isinstance(some, slice) else some
        found = np.empty((len(numbers), array.shape[1]), array.dtype)
        blocks = np.searchsorted(starts, numbers, side="right") - 1
        for number in np.unique(blocks).tolist():
            found[blocks == number] = block(number)[numbers[blocks == number] - starts[number]]
        return found

    return DaskRows(len(array), fetch, array)


def _computed(array: Any) -> Array:
    """In this thread, unless some of it was persisted on a cluster."""
    distributed = sys.modules.get("distributed")
    if distributed is None or not (futures := distributed.futures_of(array)):
        return np.asarray(array.compute(scheduler="synchronous"))
    if futures[0].client is not None:
        return np.asarray(array.compute(scheduler=futures[0].client))
    with distributed.worker_client() as client:
        return np.asarray(array.compute(scheduler=client))
