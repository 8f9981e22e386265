"""The standard deviation of each column of data, without a float64 copy of it all."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.data import as_rows
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.rows import row_chunks
from pgmbm.ir.units import Units


def unwrapped(columns: Units, data: Any) -> Any:
    """The matrix of a table read from a sparse file, if its columns need no matching by name."""
    if hasattr(data, "iloc") or not hasattr(getattr(data, "values", None), "tocsr"):
        return data
    in_order = data.columns is None or tuple(data.columns) == columns.labels
    return data.values if in_order else data


def column_deviations(columns: Units, data: Any) -> Array:
    """For an array, a DataFrame or a sparse matrix with these columns. NaN entries are skipped."""
    data = unwrapped(columns, data)
    with np.errstate(invalid="ignore", over="ignore"):
        if hasattr(data, "tocsr"):
            counts, means, squares = _sparse_squares(columns, data)
        else:
            counts, means, squares = _dense_squares(columns, data)
    if not counts.any():
        raise InvalidValueError("the data holds no values")
    if len(bad := np.flatnonzero(~np.isfinite(squares))):
        raise InvalidValueError(f"column {columns.label(bad[0])!r} holds an infinite value")
    deviations = np.sqrt(squares / np.maximum(counts, 1))
    # The mean of a constant column is rounded, which leaves a trace that is no variation.
    return np.where(deviations > 1e-10 * np.abs(means), deviations, 0.0)


def _dense_squares(columns: Units, data: Any) -> tuple[Array, Array, Array]:
    """Each column's number of values, their mean, and their squared distances from it."""
    counts, means, squares = np.zeros((3, len(columns)))
    for chunk in _chunks(columns, data):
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


def _chunks(columns: Units, data: Any) -> Iterator[Array]:
    if not hasattr(data, "iloc") or data.ndim != 2:
        rows = as_rows(columns, data, "observed")
        for chunk in row_chunks(*rows.shape):
            yield rows[chunk].astype(np.float64)
        return
    for chunk in row_chunks(*data.shape):
        yield as_rows(columns, data.iloc[chunk], "observed").astype(np.float64)


def _sparse_squares(columns: Units, data: Any) -> tuple[Array, Array, Array]:
    rows, width = data.tocsr(), len(columns)
    as_rows(columns, rows[:0], "observed")
    if not rows.has_canonical_format:
        rows = rows.copy()
        rows.sum_duplicates()

    def entries() -> Iterator[tuple[Array, Array]]:
        for chunk in row_chunks(rows.nnz, 1):
            yield rows.indices[chunk], rows.data[chunk].astype(np.float64)

    counts, zeros = np.full((2, width), float(rows.shape[0]))
    sums, squares = np.zeros((2, width))
    for column, values in entries():
        is_missing = np.isnan(values)
        counts -= np.bincount(column[is_missing], minlength=width)
        zeros -= np.bincount(column, minlength=width)
        sums += np.bincount(column, np.where(is_missing, 0, values), width)
    means = sums / np.maximum(counts, 1)
    for column, values in entries():
        distances = np.where(np.isnan(values), 0, values - means[column])
        squares += np.bincount(column, distances**2, width)
    return counts, means, squares + zeros * means**2
