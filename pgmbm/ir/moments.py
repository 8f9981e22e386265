"""The means and variances of the columns of data, without a copy of it."""

from typing import Any, NamedTuple

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.data import as_streamed
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.rows import LazyRows, Rows, SparseRows, cached_chunks, row_chunks
from pgmbm.ir.units import Units


class Moments(NamedTuple):
    """Over the cells of each column that are given. Where none is, `mass` is 0 and the rest NaN."""

    mass: Array
    mean: Array
    variance: Array


def slot_rates(columns: Units, rows: Rows, row_weights: Array) -> Array:
    """(slots, 2) means and variances. A fraction stands for a state that is drawn from it."""
    is_real = columns.is_real[columns.slot_unit]

    def slots(some: slice | Array) -> Array:
        values = rows[some]
        return np.where(np.isnan(values)[:, columns.slot_unit], np.nan, columns.slot_values(values))

    values = LazyRows(len(rows), slots) if columns.is_one_hot.any() else rows
    if is_real.any() or isinstance(values, SparseRows):
        _, mean, variance = _moments(values, row_weights)
    else:
        mean, variance = _means(values, row_weights), np.zeros(len(is_real))
    mean = np.where(is_real, mean, mean.clip(-1, 1))  # rounding may overshoot
    return np.column_stack([mean, np.where(is_real, variance, columns.slot_variances(mean))])


def column_deviations(columns: Units, data: Any) -> Array:
    """The standard deviation of each column's values as they stand. NaN cells are skipped."""
    rows = as_streamed(columns, data, "observed")
    mass, _, variance = _moments(rows, np.broadcast_to(1.0, len(rows)))
    if not mass.any():
        raise InvalidValueError("the data holds no values")
    if len(bad := np.flatnonzero((mass > 0) & ~np.isfinite(variance))):
        raise InvalidValueError(f"column {columns.label(bad[0])!r} holds an infinite value")
    return np.sqrt(np.nan_to_num(variance))


def _means(rows: Rows, weights: Array) -> Array:
    """At the speed of reading: a chunk is summed in float32, unless the data is finer than that."""
    dtype = np.result_type(rows.dtype, np.float32)
    mass, sums = np.zeros((2, rows.shape[1]))
    for some, chunk in cached_chunks(rows):
        shares, values = weights[some].astype(dtype), chunk.astype(dtype, copy=False)
        if np.isnan(found := shares @ values).any():
            mass += shares @ ~np.isnan(values)
            sums += shares @ np.nan_to_num(values)
        else:
            mass += shares.sum(dtype=float)
            sums += found
    return sums / np.where(mass > 0, mass, np.nan)


def _moments(rows: Rows, weights: Array) -> Moments:
    with np.errstate(invalid="ignore", over="ignore"):
        if isinstance(rows, SparseRows):
            mass, mean, variance = _sparse_moments(rows, weights)
        else:
            mass, mean, variance = _dense_moments(rows, weights)
        # The mean of a constant column is rounded, which leaves a trace that is no variation.
        is_trace = np.isfinite(variance) & (np.sqrt(variance) <= 1e-10 * np.abs(mean))
    return Moments(mass, mean, np.where(is_trace, 0.0, variance))


def _dense_moments(rows: Rows, weights: Array) -> Moments:
    """By the pairwise update of Chan, Golub and LeVeque, which a large mean does not upset."""
    masses, means, squares = np.zeros((3, rows.shape[1]))
    for some in row_chunks(*rows.shape):
        chunk, shares = rows[some].astype(np.float64), weights[some, None]
        is_missing = np.isnan(chunk)
        chunk[is_missing] = 0
        mass = shares[:, 0] @ ~is_missing if is_missing.any() else shares.sum()
        mean = (shares * chunk).sum(axis=0) / np.where(mass > 0, mass, 1)
        chunk -= mean
        chunk[is_missing] = 0
        share = mass / np.where(masses + mass > 0, masses + mass, 1)
        own = np.einsum("ij,ij->j", shares * chunk, chunk)
        squares += own + (mean - means) ** 2 * masses * share
        means += (mean - means) * share
        masses += mass
    return Moments(masses, np.where(masses > 0, means, np.nan), squares / masses)


def _sparse_moments(rows: SparseRows, weights: Array) -> Moments:
    width = rows.shape[1]
    n_stored, stored, given, sums, squares = np.zeros((5, width))
    for first, column, values in rows.entries():
        shares, is_given = weights[rows.rows_of(first, len(values))], ~np.isnan(values)
        n_stored += np.bincount(column, minlength=width)
        stored += np.bincount(column, shares, width)
        given += np.bincount(column, shares * is_given, width)
        sums += np.bincount(column, np.where(is_given, shares * values, 0), width)
    zeros = np.where(n_stored < len(rows), np.maximum(weights.sum() - stored, 0), 0)
    mass = given + zeros
    mean = sums / mass
    for first, column, values in rows.entries():
        distances = np.where(np.isnan(values), 0, values - mean[column])
        shares = weights[rows.rows_of(first, len(values))]
        squares += np.bincount(column, shares * distances**2, width)
    return Moments(mass, mean, (squares + zeros * mean**2) / mass)
