"""A sparse matrix on the card, whose products come out the same every time."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from pgmbm.backends.cuda.links import cut
from pgmbm.ir.arguments import Array

if TYPE_CHECKING:
    from pgmbm.backends.cuda.device import Device


class SparseMatrix:
    """A product sums pieces of rows, and then the pieces, so that no long row holds it up."""

    def __init__(self, device: "Device", matrix: Any, data: Array, places: Any = None) -> None:
        """`data` stands for the entries of the CSR `matrix`, in the order of `places`."""
        self._device, self._matrix, self.data = device, matrix, data
        lengths = np.diff(matrix.indptr)
        counts = np.ceil(np.sqrt(lengths) / 4).astype(np.int64)
        pieces = cut(matrix.indptr[:-1], lengths, counts)
        self._piece_starts = device.records(np.append(pieces.first, matrix.nnz))
        self._row_starts = device.records(np.append(0, np.cumsum(counts)))
        self._places = device.records(np.arange(matrix.nnz) if places is None else places)
        self._columns = device.records(matrix.indices)

    @cached_property
    def T(self) -> "SparseMatrix":
        numbered = self._matrix.astype(np.int64)
        numbered.data[:] = np.arange(numbered.nnz)
        turned = numbered.T.tocsr()
        return SparseMatrix(self._device, turned, self.data, turned.data)

    def __matmul__(self, vector: Array) -> Array:
        precise = vector.astype(np.float64, order="C", copy=False)
        pieces = self._sums(self._piece_starts, self._places, self.data, self._columns, precise)
        return self._sums(self._row_starts, None, None, None, pieces)

    def _sums(self, starts: Array, *entries: Any) -> Array:
        sums = self._device.empty(len(starts) - 1, np.float64)
        kernel = self._device.kernel("vectors.cu", "sum_runs")
        kernel.over(len(sums), starts, len(sums), *entries, sums)
        return sums
