"""Where a backend keeps its arrays. This class is the host; a device overrides its methods.

A device's arrays take numpy's functions, so code that is written for numpy serves both, as long as
all the arrays that it combines have been `put` in the same place.
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.indexing import in_cache
from pgmbm.ir.rows import Rows, is_small
from pgmbm.lower.layout import Block


class Arrays:
    def put(self, array: Array) -> Array:
        """The array in this place. One that is already here is not copied."""
        return array

    def get(self, array: Array) -> Array:
        """The array on the host."""
        return array

    def resident(self, rows: Rows) -> Rows:
        """The same rows, kept here if there is room for them."""
        return rows

    def in_place(self, rows: Rows) -> Array | None:
        """The array in which kernels can read `resident` rows, if they need not be fetched."""
        if not isinstance(rows, np.ndarray):
            return None
        # A small array is put, once, in the form that kernels read fastest.
        dtype = np.uint8 if rows.dtype == np.uint8 else np.float32
        return np.ascontiguousarray(rows, dtype) if is_small(rows) else rows

    def sparse(self, matrix: Any) -> Any:
        """A CSR matrix as something here with `@`, `data`, and a `T` that shares that data."""
        return matrix

    def block(self, block: Block, parameters: Array) -> Array:
        """A block's weights as a view of the parameters."""
        return block.matrix(parameters)

    def chunks(self, length: int) -> Iterable[slice]:
        """The parts in which a long vector is best worked through."""
        return in_cache(length)

    def within_memory(self) -> AbstractContextManager[None]:
        """Turns a lack of memory here into an error that says what to do."""
        return nullcontext()


HOST = Arrays()
