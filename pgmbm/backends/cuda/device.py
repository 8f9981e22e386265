"""The card: finding it, keeping arrays on it, and compiling and launching kernels."""

import re
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from importlib.resources import files
from typing import Any

import numpy as np

from pgmbm.backends.arrays import Arrays
from pgmbm.backends.cuda.sparse import SparseMatrix
from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import BudgetError, DeviceError
from pgmbm.ir.rows import DeviceRows, Rows, row_chunks
from pgmbm.lower.layout import Block

#: Rows are kept on the card if they take no more than this share of its free memory.
_ROWS_SHARE = 0.25
_SMALL_BYTES = 2**14
_OTHERWISE = 'or choose another backend, such as "numba"'
_FORMATS = {int: "i", bool: "i", float: "d", np.uint64: "Q"}


@cache
def current() -> "Device":
    """CuPy's current card, or a `DeviceError` that says what is lacking."""
    try:
        import cupy
    except ImportError:
        raise DeviceError(
            f"the cuda backend needs CuPy; run pip install 'pgmbm[cuda]', {_OTHERWISE}"
        ) from None
    return Device(cupy)


def source(name: str) -> str:
    """A file of this package with its includes filled in, so that CuPy's cache sees them change."""
    text = (files(__package__) / name).read_text(encoding="utf-8")
    return re.sub(r'#include "(.+)"', lambda found: source(found[1]), text)


class Device(Arrays):
    def __init__(self, cupy: Any) -> None:
        self.xp = cupy
        try:
            limits = cupy.cuda.Device().attributes
        except cupy.cuda.runtime.CUDARuntimeError as error:
            name = str(error).partition(":")[0]
            lack = {
                "cudaErrorInsufficientDriver": "no NVIDIA driver for CUDA 13; install one",
                "cudaErrorNoDevice": "no NVIDIA card; check CUDA_VISIBLE_DEVICES",
            }.get(name, f"a card that it cannot use ({error}); check nvidia-smi")
            raise DeviceError(f"the cuda backend found {lack}, {_OTHERWISE}") from None
        self.processors, self.warp = limits["MultiProcessorCount"], limits["WarpSize"]
        self.most_threads = limits["MaxThreadsPerBlock"]
        self.most_shared = limits["MaxSharedMemoryPerBlockOptin"]
        #: In a block, for most kernels.
        self.threads = min(256, self.most_threads)
        self._module, self._kernel = cache(self._compile), cache(self._load)
        self._remembered = lru_cache(64)(self._from_bytes)

    def put(self, array: Array) -> Array:
        if isinstance(array, self.xp.ndarray):
            return array
        with self.within_memory():
            return self.xp.asarray(np.ascontiguousarray(array))

    def constant(self, array: Array, dtype: Any) -> Array:
        """`put`, for what nothing will write to. Small arrays come back at every step."""
        array = np.asarray(array, dtype)
        if array.nbytes > _SMALL_BYTES:
            return self.put(array)
        return self._remembered(array.tobytes(), array.dtype)

    def _from_bytes(self, content: bytes, dtype: Any) -> Array:
        return self.put(np.frombuffer(content, dtype))

    def records(self, *columns: Any) -> Array:
        """An array of structs of int, with a field for each column."""
        table = np.empty((np.broadcast(*columns).size, len(columns)), np.int32)
        for place, column in enumerate(columns):
            table[:, place] = column
        return self.put(table)

    def get(self, array: Array) -> Array:
        with self.within_memory():
            return self.xp.asnumpy(array)

    def empty(self, shape: Any, dtype: Any) -> Array:
        with self.within_memory():
            return self.xp.empty(shape, dtype)

    def zeros(self, shape: Any, dtype: Any) -> Array:
        with self.within_memory():
            return self.xp.zeros(shape, dtype)

    def resident(self, rows: Rows) -> Rows:
        if isinstance(rows, DeviceRows):
            with self.within_memory():
                return DeviceRows(len(rows), rows.fetch, self.xp.from_dlpack(rows.array))
        dtype = np.dtype(np.uint8 if rows.dtype == np.uint8 else np.float32)
        if len(rows) * rows.shape[1] * dtype.itemsize > _ROWS_SHARE * self.free_bytes():
            return rows
        array = self.empty(rows.shape, dtype)
        for some in row_chunks(*rows.shape):
            array[some].set(np.ascontiguousarray(rows[some], dtype))  # type: ignore[attr-defined]
        return DeviceRows(len(rows), rows.__getitem__, array)

    def in_place(self, rows: Rows) -> Array | None:
        return rows.array if isinstance(rows, DeviceRows) else None

    def sparse(self, matrix: Any) -> SparseMatrix:
        return SparseMatrix(self, matrix, self.put(matrix.data.astype(np.float32)))

    def block(self, block: Block, parameters: Array) -> Array:
        strides = block.stride * parameters.itemsize, parameters.itemsize
        return self.xp.lib.stride_tricks.as_strided(parameters[block.first :], block.shape, strides)

    def chunks(self, length: int) -> Iterable[slice]:
        return (slice(first, first + 2**26) for first in range(0, length, 2**26))

    def free_bytes(self) -> int:
        return self.xp.cuda.Device().mem_info[0] + self.xp.get_default_memory_pool().free_bytes()

    @contextmanager
    def within_memory(self) -> Iterator[None]:
        try:
            yield
        except self.xp.cuda.memory.OutOfMemoryError as error:
            total = self.xp.cuda.Device().mem_info[1]
            raise BudgetError(
                f"the card's {total / 1e9:,.1f} GB of memory are too few for this job ({error}); "
                f"use fewer chains or a smaller batch_size, free the card of other work, "
                f"{_OTHERWISE}"
            ) from None

    def wait(self) -> None:
        """Until all that has been launched is done."""
        self.xp.cuda.get_current_stream().synchronize()

    def kernel(self, file: str, name: str, **macros: Any) -> "Kernel":
        """Compiled when first asked for, and kept on disk by CuPy."""
        return self._kernel(file, name, tuple(macros.items()))

    def _load(self, file: str, name: str, macros: tuple[tuple[str, Any], ...]) -> "Kernel":
        return Kernel(self, self._module(file, macros).get_function(name))

    def _compile(self, file: str, macros: tuple[tuple[str, Any], ...]) -> Any:
        every = {"WARP": self.warp, "THREADS": self.threads, "MOST_THREADS": self.most_threads}
        options = tuple(f"-D{name}={value}" for name, value in (every | dict(macros)).items())
        code = source(file)
        # CuPy then launches so that all blocks run at once, as a barrier across them needs.
        waits = code.count("grid_barrier(") > 1
        return self.xp.RawModule(code=code, options=options, enable_cooperative_groups=waits)


class Kernel:
    """Arguments are arrays on the card, None for a null pointer, Python's int and float for C's
    int and double, `np.uint64`, and tuples of these for structs.
    """

    def __init__(self, device: Device, function: Any) -> None:
        self._device, self._function = device, function
        self._resident_blocks = cache(self._count_resident_blocks)
        function.max_dynamic_shared_size_bytes = device.most_shared

    def blocks_for(self, n_items: float, shared: int = 0) -> int:
        """A thread for each item, but no more blocks than run at once."""
        wanted = max(1, -int(-n_items // self._device.threads))
        return min(wanted, self._resident_blocks(self._device.threads, shared))

    def over(self, n_items: float, *arguments: Any) -> None:
        self.launch(self.blocks_for(n_items), *arguments)

    def launch(self, blocks: int, *arguments: Any, threads: int = 0, shared: int = 0) -> None:
        threads = threads or self._device.threads
        packed = tuple(_by_value(argument) for argument in arguments)
        self._function((blocks,), (threads,), packed, shared_mem=shared)

    def _count_resident_blocks(self, threads: int, shared: int) -> int:
        count = self._device.xp.cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor
        return self._device.processors * count(self._function.kernel.ptr, threads, shared)


def _by_value(argument: Any) -> Array:
    """CuPy passes a structured array of one element as the bytes that it holds."""
    values: list[Any] = []
    content = struct.pack(_layout(argument, values), *values)
    return np.frombuffer(content, _opaque(len(content)))


def _layout(argument: Any, values: list[Any]) -> str:
    """The argument's format for `struct`. Its scalars are appended to `values`."""
    if isinstance(argument, tuple):
        fields = "".join([_layout(field, values) for field in argument])
        # A struct begins and ends at the alignment of its widest field.
        return f"0Q{fields}0Q" if "Q" in fields or "d" in fields else fields
    if (code := _FORMATS.get(type(argument))) is None:
        code, argument = "Q", 0 if argument is None else argument.data.ptr
    values.append(argument)
    return code


@cache
def _opaque(size: int) -> np.dtype[Any]:
    return np.dtype([("bytes", np.uint8, (size,))])
