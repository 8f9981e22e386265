"""How strongly each pair of data columns depends on each other, a block of columns at a time.

Everything follows from the covariances of *features*: a unit's value, or for a categorical unit
the indicators of all states but the first. A sparse zero is then a zero in every feature. A
missing value counts as its column's mean, which weakens the pairs that are seldom seen together.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, Literal, TypeAlias

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.data import as_rows, check_values
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.rows import row_chunks
from pgmbm.ir.unit_types import Kind
from pgmbm.ir.units import Units
from pgmbm.passes.spread import column_deviations, unwrapped

Measure: TypeAlias = Literal["correlation", "mutual_information"]


class Dependence:
    """The pairwise dependence of the observed units `chosen`, numbered in that order."""

    def __init__(self, units: Units, chosen: Array, data: Any) -> None:
        columns = units.take(units.observed)
        data = unwrapped(columns, data)
        self._rows = (_sparse_rows if hasattr(data, "tocsr") else _dense_rows)(columns, data)
        is_sparse = hasattr(self._rows, "tocsr")
        self._columns = np.searchsorted(units.observed, chosen)
        #: False for a column that is constant or always missing. It depends on nothing.
        self.varies: Array = column_deviations(columns, self._rows)[self._columns] > 0
        self._kind, self._n_states = units.kind[chosen], units.n_states[chosen]
        self._width = np.where(self._kind == Kind.CATEGORICAL, np.maximum(self._n_states - 1, 1), 1)
        self._first = np.cumsum(self._width) - self._width
        self._owner = np.repeat(np.arange(len(chosen)), self._width)
        self._mean, deviation = self._sparse_moments() if is_sparse else self._dense_moments()
        is_live = self.varies[self._owner] & (deviation > 0)
        self._deviation = np.where(is_live, deviation, 0.0)
        self._scale = is_live / np.where(is_live, deviation, 1.0)

    @cached_property
    def spread(self) -> Array:
        """A bit's standard deviation, and its like for other types; 0.5 for any Gaussian."""
        _, owner, _, variance = self._states
        spread = np.sqrt(np.bincount(owner, variance) / 2)
        return np.where(self._kind == Kind.GAUSSIAN, 0.5, spread) * self.varies

    def blocks(self, units: Array) -> Iterator[Array]:
        """These units, so few at a time that their dependence on all others takes little room."""
        n_states = np.maximum(self._n_states, 1)
        entries = np.cumsum(n_states[units]) * n_states.sum()
        return filter(len, np.split(units, np.flatnonzero(np.diff(entries // 2**21)) + 1))

    def strength(self, block: Array, measure: Measure) -> Array:
        """(len(block), units), from 0 for independent columns up to 1.

        Correlation is |r|, which for categorical units is Cramér's V or the correlation ratio.
        Mutual information I is put on the same scale as sqrt(1 - exp(-2 I)) (Linfoot 1957).
        """
        if measure == "mutual_information":
            return np.sqrt(-np.expm1(-2 * self.information(block)))
        if not (self._kind == Kind.CATEGORICAL).any():
            return np.minimum(np.abs(self._correlations(block)), 1)
        return np.sqrt(self._squared_correlation(block, self._state_covariances(block)))

    def information(self, block: Array) -> Array:
        """(len(block), units) mutual information in nats. Grey levels count as probabilities.

        A pair that holds a Gaussian gets -ln(1 - r^2) / 2, as two Gaussians would.
        """
        from scipy.special import rel_entr

        _, _, probability, _ = self._states
        covariances = self._state_covariances(block)
        independent = np.outer(probability[self._states_of(block)], probability)
        joint = np.maximum(independent + covariances, 0) * (independent > 0)
        information = np.maximum(self._by_unit(block, rel_entr(joint, independent)), 0)
        if (is_gaussian := self._kind == Kind.GAUSSIAN).any():
            squared = np.minimum(self._squared_correlation(block, covariances), 1 - 1e-12)
            has_gaussian = is_gaussian[block, None] | is_gaussian
            information = np.where(has_gaussian, -np.log1p(-squared) / 2, information)
        return information

    def _squared_correlation(self, block: Array, covariances: Array) -> Array:
        """The mean of the squared canonical correlations of each pair."""
        _, owner, probability, variance = self._states
        is_categorical = self._kind == Kind.CATEGORICAL
        n_states = np.maximum(self._n_states, 1)
        divisor = np.where(is_categorical[owner], probability, variance * n_states[owner])
        weight = (divisor > 0) / np.where(divisor > 0, divisor, 1)
        squares = covariances**2 * weight[self._states_of(block), None] * weight
        rank = np.maximum(np.bincount(owner, probability > 0) - 1, 1)
        return np.minimum(self._by_unit(block, squares) / np.minimum(rank[block, None], rank), 1)

    @cached_property
    def _states(self) -> tuple[Any, Array, Array, Array]:
        """A matrix from standardised features to states; each state's unit, mean and variance.

        The first state's indicator is one less the sum of the others. A Gaussian has one "state",
        which is its standardised value.
        """
        from scipy.sparse import coo_array

        n_states = np.maximum(self._n_states, 1)
        owner = np.repeat(np.arange(len(n_states)), n_states)
        features, kind = np.arange(len(self._owner)), self._kind[self._owner]
        first = (np.cumsum(n_states) - n_states)[self._owner]
        has_others = n_states[self._owner] > 1
        own = first + (features - self._first[self._owner] + 1) * has_others
        size = np.where(kind == Kind.SPIN, 0.5, 1.0) * self._deviation
        size = np.where(kind == Kind.GAUSSIAN, self._deviation > 0, size)
        ends = np.concatenate([own, first]), np.tile(features, 2)
        shape = len(owner), len(features)
        matrix = coo_array((np.concatenate([size, -size * has_others]), ends), shape=shape).tocsr()
        probability = np.zeros(len(owner))
        probability[own] = np.where(kind == Kind.SPIN, (self._mean + 1) / 2, self._mean)
        probability[own[~has_others]] = 0
        probability[first] = np.maximum(1 - np.bincount(owner, probability), 0)[self._owner]
        variance = probability * (1 - probability)
        is_single = kind != Kind.CATEGORICAL
        variance[own[is_single]] = variance[first[is_single]] = size[is_single] ** 2
        return matrix, owner, probability, variance

    def _states_of(self, block: Array) -> Array:
        return _runs(np.maximum(self._n_states, 1), block)

    def _state_covariances(self, block: Array) -> Array:
        matrix, features = self._states[0], _runs(self._width, block)
        left = matrix[self._states_of(block)][:, features]
        return np.asarray(left @ (matrix @ self._correlations(features).T).T)

    def _by_unit(self, block: Array, by_state: Array) -> Array:
        n_states = np.maximum(self._n_states, 1)
        for axis, widths in enumerate((n_states[block], n_states)):
            by_state = np.add.reduceat(by_state, np.cumsum(widths) - widths, axis=axis)
        return by_state

    def _correlations(self, features: Array) -> Array:
        n_rows = self._rows.shape[0]
        if hasattr(self._rows, "tocsr"):
            found = (self._by_feature[features] @ self._rows).toarray() / n_rows
            found -= np.outer(self._mean[features], self._mean)
            return np.asarray(found * self._scale[features, None] * self._scale)
        found = np.zeros((len(features), len(self._owner)))
        for values in self._dense_features():
            values -= self._mean
            values *= self._scale
            standard = values.astype(np.float32)
            standard[np.isnan(standard)] = 0
            found += standard[:, features].T @ standard
        return found / n_rows

    def _dense_features(self) -> Iterator[Array]:
        indicators = np.flatnonzero(self._kind[self._owner] == Kind.CATEGORICAL)
        states = indicators - self._first[self._owner[indicators]] + 1
        for chunk in row_chunks(len(self._rows), len(self._owner)):
            values = self._rows[chunk].take(self._columns[self._owner], axis=1).astype(np.float64)
            codes = values[:, indicators]
            values[:, indicators] = np.where(np.isnan(codes), np.nan, codes == states)
            yield values

    def _dense_moments(self) -> tuple[Array, Array]:
        counts, sums, squares = np.zeros((3, len(self._owner)))
        for values in self._dense_features():
            is_given = ~np.isnan(values)
            counts += is_given.sum(axis=0)
            sums += values.sum(axis=0, where=is_given)
        mean = sums / np.maximum(counts, 1)
        for values in self._dense_features():
            squares += np.square(values - mean).sum(axis=0, where=~np.isnan(values))
        return mean, np.sqrt(squares / np.maximum(counts, 1))

    def _sparse_moments(self) -> tuple[Array, Array]:
        """Also turns the rows into features, with means in place of missing values."""
        from scipy.sparse import coo_array

        entries = self._rows[:, self._columns].tocoo()
        row, unit, value = entries.row, entries.col, entries.data
        n_rows, n_features = entries.shape[0], len(self._owner)
        is_missing, is_code = np.isnan(value), self._kind[unit] == Kind.CATEGORICAL
        counts = np.maximum(n_rows - np.bincount(unit, is_missing, len(self._kind)), 1)
        feature = self._first[unit] + np.where(is_code & ~is_missing, value - 1, 0).astype(np.int64)
        feature, value = feature[~is_missing], np.where(is_code, 1.0, value)[~is_missing]
        mean, square = (
            np.bincount(feature, power, n_features) / counts[self._owner]
            for power in (value, value**2)
        )
        gaps = _runs(self._width, unit[is_missing])
        gap_rows = np.repeat(row[is_missing], self._width[unit[is_missing]])
        ends = np.concatenate([row[~is_missing], gap_rows]), np.concatenate([feature, gaps])
        values = np.concatenate([value, mean[gaps]])
        self._rows = coo_array((values, ends), shape=(n_rows, n_features)).tocsr()
        self._by_feature = self._rows.T.tocsr()
        return mean, np.sqrt(np.maximum(square - mean**2, 0))


def _runs(widths: Array, chosen: Array) -> Array:
    """The members of the chosen runs, where consecutive runs have these widths."""
    width = widths[chosen]
    shift = (np.cumsum(widths) - widths)[chosen] - (np.cumsum(width) - width)
    return np.repeat(shift, width) + np.arange(width.sum())


def _dense_rows(columns: Units, data: Any) -> Any:
    """Rows that are nearly all zeros come back sparse, which makes their products far cheaper."""
    from scipy.sparse import csr_array, vstack

    rows = as_rows(columns, data, "observed")
    check_values(columns, rows, fractions=True, missing=True)
    if np.count_nonzero(rows) >= 0.03 * rows.size:
        return rows
    chunks = row_chunks(*rows.shape)
    return vstack([csr_array(rows[chunk].astype(np.float64)) for chunk in chunks], format="csr")


def _sparse_rows(columns: Units, data: Any) -> Any:
    from scipy.sparse import csr_array

    as_rows(columns, data.tocsr()[:0], "observed")
    if data.dtype.kind == "c":
        raise InvalidValueError(f"data must be real, not {data.dtype}")
    rows = csr_array(data, dtype=np.float64, copy=True)
    rows.sum_duplicates()
    rows.eliminate_zeros()
    # Rows made of each column's most doubtful values stand in for all, which are never made dense.
    is_fraction = rows.data != np.rint(rows.data)
    for pick, entries in ((np.fmin, slice(None)), (np.fmax, slice(None)), (np.fmax, is_fraction)):
        doubtful = np.full(len(columns), np.nan)
        pick.at(doubtful, rows.indices[entries], rows.data[entries])
        given = np.flatnonzero(~np.isnan(doubtful))
        check_values(columns.take(given), doubtful[None, given], fractions=True)
    return rows
