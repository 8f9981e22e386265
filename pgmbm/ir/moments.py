"""The means and variances of the columns of data, without a copy of it."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.data import as_streamed
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.rows import LazyRows, Rows, SparseRows, cached_chunks, row_chunks
from pgmbm.ir.units import Units


class Moments(NamedTuple):
    """Over the cells of each column that are given. Where none is, `mass` is 0 and `mean` NaN."""

    mass: Array
    mean: Array
    #: The weighted sum of squared deviations from the mean.
    squares: Array

    @property
    def variance(self) -> Array:
        return self.squares / np.where(self.mass > 0, self.mass, np.nan)


def slot_rates(columns: Units, rows: Rows, row_weights: Array) -> Array:
    """(slots, 2) means and variances. A fraction stands for a state that is drawn from it."""
    is_real = columns.is_real[columns.slot_unit]

    def slots(some: slice | Array) -> Array:
        values = rows[some]
        return np.where(np.isnan(values)[:, columns.slot_unit], np.nan, columns.slot_values(values))

    values = LazyRows(len(rows), slots) if columns.is_one_hot.any() else rows
    if is_real.any() or isinstance(values, SparseRows):
        moments = column_moments(values, row_weights)
        mean, variance = moments.mean, moments.variance
    else:
        mean, variance = _means(values, row_weights), np.zeros(len(is_real))
    mean = np.where(is_real, mean, mean.clip(-1, 1))  # rounding may overshoot
    return np.column_stack([mean, np.where(is_real, variance, columns.slot_variances(mean))])


def column_deviations(columns: Units, data: Any) -> Array:
    """The standard deviation of each column's values as they stand. NaN cells are skipped."""
    rows = as_streamed(columns, data, "observed")
    moments = column_moments(rows)
    mass, variance = moments.mass, moments.variance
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
        own, values = weights[some].astype(dtype), chunk.astype(dtype, copy=False)
        if np.isnan(found := own @ values).any():
            mass += own @ ~np.isnan(values)
            sums += own @ np.nan_to_num(values)
        else:
            mass += own.sum(dtype=float)
            sums += found
    return sums / np.where(mass > 0, mass, np.nan)


def column_moments(rows: Rows, weights: Array | None = None) -> Moments:
    """Of dense, lazy or sparse (rows, columns), under (rows,) sample weights. NaN is skipped."""
    weights = np.broadcast_to(1.0, len(rows)) if weights is None else weights
    with np.errstate(invalid="ignore", over="ignore"):
        if isinstance(rows, SparseRows):
            found = _sparse_moments(rows, weights)
        else:
            parts = (_dense_moments(rows[some], weights[some]) for some in row_chunks(*rows.shape))
            found = pooled(parts, rows.shape[1])
        # Rounding the mean of a constant column leaves a tiny variance, which must count as 0.
        is_zero = np.isfinite(found.squares) & (
            np.sqrt(found.variance) <= 1e-10 * np.abs(found.mean)
        )
    return found._replace(squares=np.where(is_zero, 0.0, found.squares))


def pooled(parts: Iterable[Moments], width: int) -> Moments:
    """The moments of several sets of rows together.

    This is the pairwise update of Chan, Golub and LeVeque, which a large mean does not upset.
    """
    masses, means, squares = np.zeros((3, width))
    for mass, mean, own in parts:
        shift = np.where(mass > 0, mean - means, 0)
        fraction = mass / np.where(masses + mass > 0, masses + mass, 1)
        squares += own + shift**2 * masses * fraction
        means += shift * fraction
        masses += mass
    return Moments(masses, np.where(masses > 0, means, np.nan), squares)


def _dense_moments(rows: Array, weights: Array) -> Moments:
    chunk = rows.astype(np.float64)
    is_missing = np.isnan(chunk)
    chunk[is_missing] = 0
    mass = weights @ ~is_missing if is_missing.any() else np.full(chunk.shape[1], weights.sum())
    mean = (weights[:, None] * chunk).sum(axis=0) / mass
    chunk -= mean
    chunk[is_missing] = 0
    return Moments(mass, mean, np.einsum("ij,ij->j", weights[:, None] * chunk, chunk))


def _sparse_moments(rows: SparseRows, weights: Array) -> Moments:
    width = rows.shape[1]
    n_stored, stored, given, sums, squares = np.zeros((5, width))
    for first, column, values in rows.entries():
        own, is_given = weights[rows.rows_of(first, len(values))], ~np.isnan(values)
        n_stored += np.bincount(column, minlength=width)
        stored += np.bincount(column, own, width)
        given += np.bincount(column, own * is_given, width)
        sums += np.bincount(column, np.where(is_given, own * values, 0), width)
    zeros = np.where(n_stored < len(rows), np.maximum(weights.sum() - stored, 0), 0)
    mass = given + zeros
    mean = sums / mass
    for first, column, values in rows.entries():
        distances = np.where(np.isnan(values), 0, values - mean[column])
        own = weights[rows.rows_of(first, len(values))]
        squares += np.bincount(column, own * distances**2, width)
    return Moments(mass, mean, squares + np.nan_to_num(zeros * mean**2, posinf=np.inf))
