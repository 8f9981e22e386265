"""A topology learnt from the data: each hidden unit sees features that vary together."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from pgmbm.ir.arguments import Array, Seed, generator, positive, whole
from pgmbm.ir.data import streamed_rows
from pgmbm.ir.errors import BudgetError, InvalidValueError, one_of
from pgmbm.ir.indexing import runs
from pgmbm.ir.model import Model
from pgmbm.ir.moments import Moments, column_deviations, column_moments, pooled
from pgmbm.ir.rows import Rows, SparseRows, chunks, row_chunks, sparse_rows
from pgmbm.ir.units import Role, Units
from pgmbm.passes.base import check_budget
from pgmbm.passes.topology import Layered

Measure: TypeAlias = Literal["correlation", "mutual_information"]

_DEFAULT_DEGREE = 20
#: Pairs of features to weigh: over an hour's work.
_MAX_PAIRS = 10**11


@dataclass(frozen=True, kw_only=True)
class Neighborhoods(Layered):
    """Join each hidden unit to a centre feature and to features that depend on it in the data.

    Parameters
    ----------
    between : pair of selections
        The units to join. A selection is a label, a group's name, a role, or a list of those.
    scale : float
        The standard deviation of the new weights.
    n_weights : int, optional
        The most edges to add, links included. By default 20 for each hidden unit, and the links.
    n_links : int
        Join this many of the most dependent pairs of features directly.
    measure : {"correlation", "mutual_information"}
        How dependence is measured. Mutual information suits rare events.
    sharpness : float
        A feature is drawn with probability proportional to its dependence to this power.
    max_features : int, optional
        Join only this many features, those whose values vary most. The others get only a bias.

    Examples
    --------
    >>> from pgmbm import Model, Unit, passes
    >>> units = {i: Unit(role="visible" if i < 3 else "hidden") for i in range(5)}
    >>> layers = Model.from_terms({}, units=units)
    >>> rows = [[0, 0, 0], [1, 0, 1], [0, 1, 0], [1, 1, 1]]
    >>> linked = passes.Neighborhoods(n_weights=1, n_links=1).apply(layers, data=rows, rng=0)
    >>> linked.factors(2)[0]
    array([[0, 2]])
    """

    n_weights: int | None = None
    n_links: int = 0
    measure: Measure = "correlation"
    sharpness: float = 4.0
    max_features: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        whole("n_links", self.n_links, minimum=0)
        one_of("measure", self.measure, get_args(Measure))
        positive("sharpness", self.sharpness, or_zero=True)
        if self.max_features is not None:
            whole("max_features", self.max_features)
        if self.n_weights is not None and whole("n_weights", self.n_weights) < self.n_links:
            raise InvalidValueError(
                f"n_weights ({self.n_weights:,}) includes the n_links ({self.n_links:,}), "
                f"so it cannot be smaller"
            )

    def apply(self, model: Model, *, data: Any = None, rng: Seed = None) -> Model:
        rng, units = generator(rng), model.units
        features, hidden = self.layers(units, needs_second=self.n_weights != self.n_links)
        if len(unseen := features[units.role[features] == Role.HIDDEN]):
            raise InvalidValueError(
                f"neighborhoods reads its first layer from the data, "
                f"but {units.label(unseen[0])!r} is hidden"
            )
        if data is None:
            raise InvalidValueError(
                "neighborhoods learns from rows: give data=X, or data.train in a spec"
            )
        layer, features = features, self._most_varied(units, features, data)
        dependence = Dependence(units, features, data)
        n_live = int(dependence.varies.sum())
        n_links = min(self.n_links, n_live * (n_live - 1) // 2)
        n_edges = _DEFAULT_DEGREE * len(hidden)
        if self.n_weights is not None:
            n_edges = self.n_weights - self.n_links
        n_edges = min(n_edges, n_live * len(hidden))
        check_budget("neighborhoods", n_edges + n_links, 2, "lower n_weights")
        if (n_pairs := (len(hidden) + n_live * bool(n_links)) * len(features)) > _MAX_PAIRS:
            raise BudgetError(
                f"neighborhoods would weigh {n_pairs:.2g} pairs of features, over its limit of "
                f"{_MAX_PAIRS:.0e}; set max_features, or use xbm, which is linear"
            )

        degrees = np.diff(np.arange(len(hidden) + 1) * n_edges // max(len(hidden), 1))
        hidden, degrees = hidden[degrees > 0], degrees[degrees > 0]
        centres = _centres(dependence.spread, len(hidden), rng)
        is_input = units.role[features] == Role.INPUT
        strongest = _StrongestPairs(n_links, dependence.varies, is_input)
        edges = []
        wanted = np.flatnonzero(dependence.varies) if n_links else np.unique(centres)
        for block in dependence.blocks(wanted):
            strength = dependence.strength(block, self.measure)
            strongest.offer(block, strength)
            members = np.flatnonzero(np.isin(centres, block))
            # Many hidden units may share a centre, so their rows are bounded separately.
            for chunk in row_chunks(len(members), len(features)):
                part = members[chunk]
                rows = strength[np.searchsorted(block, centres[part])]
                row, drawn = self._draw(rows, centres[part], degrees[part], dependence.varies, rng)
                edges.append(np.column_stack([features[drawn], hidden[part[row]]]))
        pairs = np.concatenate([*edges, features[strongest.pairs]])
        return self.join_layers(model, pairs, layer, rng)

    def _most_varied(self, units: Units, features: Array, data: Any) -> Array:
        if self.max_features is None:
            return features
        rows = streamed_rows(units, data, fractions=True, missing=True)
        deviations = column_deviations(units.take(units.observed), rows)
        # Rounding must not choose among the many columns that have the same count.
        own = deviations[np.searchsorted(units.observed, features)].astype(np.float32)
        return features[np.sort(np.argsort(-own, kind="stable")[: self.max_features])]

    def _draw(
        self, strength: Array, centres: Array, degrees: Array, live: Array, rng: np.random.Generator
    ) -> tuple[Array, Array]:
        """For each row, its centre and others without replacement, by the Gumbel top-k trick."""
        keys = self.sharpness * np.log(np.maximum(strength, 1e-12)) + rng.gumbel(
            size=strength.shape
        )
        keys[:, ~live] = -np.inf
        keys[np.arange(len(keys)), centres] = np.inf
        most = int(degrees.max())
        # Degrees differ by one at most, so only the last of the best need be in its place.
        best = np.argpartition(-keys, most - 1, axis=1)[:, :most]
        row, rank = np.nonzero(np.arange(most) < degrees[:, None])
        return row, best[row, rank]


def _centres(spread: Array, count: int, rng: np.random.Generator) -> Array:
    """Features in proportion to their spread, by systematic sampling: evenly along the columns."""
    if count == 0:
        return np.empty(0, np.int64)
    live = np.flatnonzero(spread)
    ends = np.cumsum(spread[live])
    points = (np.arange(count) + rng.random()) * ends[-1] / count
    return live[np.searchsorted(ends[:-1], points, side="right")]


class _StrongestPairs:
    """The `count` strongest pairs among the blocks of rows seen so far. Never two inputs."""

    def __init__(self, count: int, is_live: Array, is_input: Array) -> None:
        self.count, self.is_live, self.is_input = count, is_live, is_input
        self.pairs, self.strength = np.empty((0, 2), np.int64), np.empty(0)

    def offer(self, block: Array, strength: Array) -> None:
        if self.count == 0:
            return
        is_candidate = (block[:, None] < np.arange(len(self.is_live))) & self.is_live
        is_candidate &= ~(self.is_input[block, None] & self.is_input)
        if len(self.pairs) == self.count:
            is_candidate &= strength > self.strength.min()
        row, column = np.nonzero(is_candidate)
        self.pairs = np.concatenate([self.pairs, np.column_stack([block[row], column])])
        self.strength = np.concatenate([self.strength, strength[row, column]])
        if len(self.pairs) > self.count:
            kept = np.argpartition(-self.strength, self.count - 1)[: self.count]
            self.pairs, self.strength = self.pairs[kept], self.strength[kept]


# How strongly each pair of data columns depends on each other, a block of columns at a time.
#
# Everything follows from the correlations of their features.


class Dependence:
    """The pairwise dependence of the observed units `chosen`, numbered in that order."""

    def __init__(self, units: Units, chosen: Array, data: Any) -> None:
        self._features = features_of(units, chosen, data)
        #: False for a column that is constant or always missing. It depends on nothing.
        self.varies = self._features.varies
        # A Gaussian has one "state", which is its standardised value.
        self._units, self._n_states = units.take(chosen), np.maximum(units.n_states[chosen], 1)
        self._first_state = np.cumsum(self._n_states) - self._n_states

    @cached_property
    def spread(self) -> Array:
        """A bit's standard deviation, and its like for other types; 0.5 for any Gaussian."""
        _, owner, _, variance = self._states
        spread = np.sqrt(np.bincount(owner, variance) / 2)
        return np.where(self._units.is_real, 0.5, spread) * self.varies

    def blocks(self, units: Array) -> Iterator[Array]:
        """These units, so few at a time that their dependence on all others takes little room."""
        entries = np.cumsum(self._n_states[units]) * self._n_states.sum()
        return filter(len, np.split(units, np.flatnonzero(np.diff(entries // 2**21)) + 1))

    def strength(self, block: Array, measure: Measure) -> Array:
        """(len(block), units), from 0 for independent columns up to 1.

        Correlation is |r|, which for categorical units is Cramér's V or the correlation ratio.
        Mutual information I is put on the same scale as sqrt(1 - exp(-2 I)) (Linfoot 1957).
        """
        if measure == "mutual_information":
            return np.sqrt(-np.expm1(-2 * self.information(block)))
        if not self._units.is_one_hot.any():
            return np.minimum(np.abs(self._features.correlations(block)), 1)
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
        if (is_gaussian := self._units.is_real).any():
            squared = np.minimum(self._squared_correlation(block, covariances), 1 - 1e-12)
            has_gaussian = is_gaussian[block, None] | is_gaussian
            information = np.where(has_gaussian, -np.log1p(-squared) / 2, information)
        return information

    def _squared_correlation(self, block: Array, covariances: Array) -> Array:
        """The mean of the squared canonical correlations of each pair."""
        _, owner, probability, variance = self._states
        is_categorical = self._units.is_one_hot
        divisor = np.where(is_categorical[owner], probability, variance * self._n_states[owner])
        weight = (divisor > 0) / np.where(divisor > 0, divisor, 1)
        squares = covariances**2 * weight[self._states_of(block), None] * weight
        rank = np.maximum(np.bincount(owner, probability > 0) - 1, 1)
        return np.minimum(self._by_unit(block, squares) / np.minimum(rank[block, None], rank), 1)

    @cached_property
    def _states(self) -> tuple[Any, Array, Array, Array]:
        """A matrix from standardised features to states; each state's unit, mean and variance.

        The first state's indicator is one less the sum of the others.
        """
        from scipy.sparse import coo_array

        unit, mean, deviation = self._features.owner, self._features.mean, self._features.deviation
        owner = np.repeat(np.arange(len(self._units)), self._n_states)
        features, own_units, first = (
            np.arange(len(unit)),
            self._units.take(unit),
            self._first_state[unit],
        )
        has_others = self._n_states[unit] > 1
        own = first + (features - self._features.first[unit] + 1) * has_others
        size = np.where(own_units.is_spin, 0.5, 1.0) * deviation
        size = np.where(own_units.is_real, deviation > 0, size)
        ends = np.concatenate([own, first]), np.tile(features, 2)
        shape = len(owner), len(features)
        matrix = coo_array((np.concatenate([size, -size * has_others]), ends), shape=shape).tocsr()
        probability = np.zeros(len(owner))
        probability[own] = np.where(own_units.is_spin, (mean + 1) / 2, mean)
        probability[own[~has_others]] = 0
        probability[first] = np.maximum(1 - np.bincount(owner, probability), 0)[unit]
        variance = probability * (1 - probability)
        is_single = ~own_units.is_one_hot
        variance[own[is_single]] = variance[first[is_single]] = size[is_single] ** 2
        return matrix, owner, probability, variance

    def _states_of(self, block: Array) -> Array:
        return runs(self._first_state[block], self._n_states[block])

    def _state_covariances(self, block: Array) -> Array:
        matrix, features = self._states[0], self._features.of_units(block)
        left = matrix[self._states_of(block)][:, features]
        return np.asarray(left @ (matrix @ self._features.correlations(features).T).T)

    def _by_unit(self, block: Array, by_state: Array) -> Array:
        for axis, widths in enumerate((self._n_states[block], self._n_states)):
            by_state = np.add.reduceat(by_state, np.cumsum(widths) - widths, axis=axis)
        return by_state


# Data as numbers that can be correlated, read a bounded part at a time.
#
# A *feature* is a unit's value, or for a categorical unit the indicator of a state other than the
# first. A sparse zero is then a zero in every feature. A missing value counts as its column's mean,
# which weakens the pairs that are seldom seen together.

#: Below this share of cells that are not zero, sparse products are far cheaper.
_SPARSE_SHARE = 0.03
#: About this many sparse entries are held at a time.
HELD_ENTRIES = 2**22


def features_of(units: Units, chosen: Array, data: Any) -> "Features":
    """For the observed units `chosen`, numbered in that order."""
    rows = streamed_rows(units, data, fractions=True, missing=True)
    if isinstance(rows, SparseRows):
        return _Sparse(units, chosen, rows, rows.matrix.nnz)
    n_entries = sum(int(np.count_nonzero(chunk)) for chunk in chunks(rows))
    if n_entries < _SPARSE_SHARE * len(rows) * rows.shape[1]:
        return _Sparse(units, chosen, rows, n_entries)
    return _Dense(units, chosen, rows)


class Features(ABC):
    def __init__(self, units: Units, chosen: Array, rows: Rows) -> None:
        self._rows, self._columns = rows, np.searchsorted(units.observed, chosen)
        #: For each unit. False if its column is constant or always missing.
        self.varies: Array = column_deviations(units.take(units.observed), rows)[self._columns] > 0
        self._is_code = units.is_one_hot[chosen]
        self._width = np.where(self._is_code, np.maximum(units.n_states[chosen] - 1, 1), 1)
        #: Each unit's first feature, and each feature's unit.
        self.first = np.cumsum(self._width) - self._width
        self.owner = np.repeat(np.arange(len(chosen)), self._width)
        moments = pooled(self._moments(), len(self.owner))
        self.mean, deviation = np.nan_to_num([moments.mean, np.sqrt(moments.variance)])
        is_live = self.varies[self.owner] & (deviation > 0)
        self.deviation = np.where(is_live, deviation, 0.0)
        self._scale = is_live / np.where(is_live, deviation, 1.0)

    def of_units(self, units: Array) -> Array:
        return runs(self.first[units], self._width[units])

    @abstractmethod
    def correlations(self, some: Array) -> Array:
        """(len(some), features)"""

    @abstractmethod
    def _moments(self) -> Iterator[Moments]:
        """The features' moments in each part of the rows."""


class _Dense(Features):
    def correlations(self, some: Array) -> Array:
        found = np.zeros((len(some), len(self.owner)))
        for values in self._values():
            values -= self.mean
            values *= self._scale
            standard = values.astype(np.float32)
            standard[np.isnan(standard)] = 0
            found += standard[:, some].T @ standard
        return found / len(self._rows)

    def _values(self) -> Iterator[Array]:
        indicators = np.flatnonzero(self._is_code[self.owner])
        states = indicators - self.first[self.owner[indicators]] + 1
        for chunk in row_chunks(len(self._rows), len(self.owner)):
            values = self._rows[chunk].take(self._columns[self.owner], axis=1).astype(np.float64)
            codes = values[:, indicators]
            values[:, indicators] = np.where(np.isnan(codes), np.nan, codes == states)
            yield values

    def _moments(self) -> Iterator[Moments]:
        return map(column_moments, self._values())


class _Sparse(Features):
    def __init__(self, units: Units, chosen: Array, rows: Rows, n_entries: int) -> None:
        self._rows_per_part = max(1, len(rows) * HELD_ENTRIES // max(1, n_entries))
        super().__init__(units, chosen, rows)

    def correlations(self, some: Array) -> Array:
        found = np.zeros((len(some), len(self.owner)))
        for by_row, by_feature in self._held or self._filled_parts():
            found += (by_feature[some] @ by_row).toarray()
        found /= len(self._rows)
        found -= np.outer(self.mean[some], self.mean)
        return found * self._scale[some, None] * self._scale

    @cached_property
    def _held(self) -> list[tuple[Any, Any]]:
        """Rows that make one part are prepared only once."""
        return list(self._filled_parts()) if self._rows_per_part >= len(self._rows) else []

    def _filled_parts(self) -> Iterator[tuple[Any, Any]]:
        for part in self._parts():
            is_missing = np.isnan(part.data)
            part.data[is_missing] = self.mean[part.indices[is_missing]]
            yield part, part.T.tocsr()

    def _moments(self) -> Iterator[Moments]:
        return (column_moments(sparse_rows(part)) for part in self._parts())

    def _parts(self) -> Iterator[Any]:
        """(some rows, features) as CSR, with NaN in every feature of a missing value."""
        from scipy.sparse import coo_array

        for first in range(0, len(self._rows), self._rows_per_part):
            stop = min(first + self._rows_per_part, len(self._rows))
            entries = _as_sparse(self._rows, first, stop)[:, self._columns].tocoo()
            entries.eliminate_zeros()
            unit, value = entries.col, entries.data.astype(np.float64)
            is_missing = np.isnan(value)
            is_state = self._is_code[unit] & ~is_missing
            start = self.first[unit] + np.where(is_state, value - 1, 0).astype(np.int64)
            count = np.where(is_missing, self._width[unit], 1)
            places = entries.row.repeat(count), runs(start, count)
            values = np.where(is_state, 1.0, value).repeat(count)
            yield coo_array((values, places), shape=(stop - first, len(self.owner))).tocsr()


def _as_sparse(rows: Rows, first: int, stop: int) -> Any:
    from scipy.sparse import csr_array, vstack

    if isinstance(rows, SparseRows):
        return rows.matrix[first:stop]
    parts = (
        rows[first + some.start : first + some.stop].astype(np.float64)
        for some in row_chunks(stop - first, rows.shape[1])
    )
    return vstack([csr_array(part) for part in parts], format="csr")
