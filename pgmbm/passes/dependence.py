"""How strongly each pair of data columns depends on each other, a block of columns at a time.

Everything follows from the correlations of their features.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, Literal, TypeAlias

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.indexing import runs
from pgmbm.ir.units import Units
from pgmbm.passes.features import features_of

Measure: TypeAlias = Literal["correlation", "mutual_information"]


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
