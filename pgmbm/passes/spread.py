"""The standard deviation of each column of data, without a float64 copy of it all."""

from typing import Any

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.containers import as_streamed
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.rows import Rows, SparseRows, chunks, count_missing
from pgmbm.ir.units import Units


def column_deviations(columns: Units, data: Any) -> Array:
    """For any data with these columns. NaN entries are skipped."""
    rows = as_streamed(columns, data, "observed")
    with np.errstate(invalid="ignore", over="ignore"):
        counts, means, squares = (
            _sparse_squares(rows) if isinstance(rows, SparseRows) else _dense_squares(rows)
        )
    if not counts.any():
        raise InvalidValueError("the data holds no values")
    if len(bad := np.flatnonzero(~np.isfinite(squares))):
        raise InvalidValueError(f"column {columns.label(bad[0])!r} holds an infinite value")
    deviations = np.sqrt(squares / np.maximum(counts, 1))
    # The mean of a constant column is rounded, which leaves a trace that is no variation.
    return np.where(deviations > 1e-10 * np.abs(means), deviations, 0.0)


def _dense_squares(rows: Rows) -> tuple[Array, Array, Array]:
    """Each column's number of values, their mean, and their squared distances from it."""
    counts, means, squares = np.zeros((3, rows.shape[1]))
    for given in chunks(rows):
        chunk = given.astype(np.float64)
        is_missing = np.isnan(chunk)
        chunk[is_missing] = 0
        count = len(chunk) - is_missing.sum(axis=0)
        mean = chunk.sum(axis=0) / np.maximum(count, 1)
        chunk -= mean
        chunk[is_missing] = 0
        # The pairwise update of Chan, Golub and LeVeque, which a large mean does not upset.
        share = count / np.maximum(counts + count, 1)
        squares += np.einsum("ij,ij->j", chunk, chunk) + (mean - means) ** 2 * counts * share
        means += (mean - means) * share
        counts += count
    return counts, means, squares


def _sparse_squares(rows: SparseRows) -> tuple[Array, Array, Array]:
    width = rows.shape[1]
    counts, zeros = len(rows) - count_missing(rows), np.full(width, len(rows))
    sums, squares = np.zeros((2, width))
    for _, column, values in rows.entries():
        zeros -= np.bincount(column, minlength=width)
        sums += np.bincount(column, np.where(np.isnan(values), 0.0, values), width)
    means = sums / np.maximum(counts, 1)
    for _, column, values in rows.entries():
        distances = np.where(np.isnan(values), 0, values - means[column])
        squares += np.bincount(column, distances**2, width)
    return counts, means, squares + zeros * means**2
