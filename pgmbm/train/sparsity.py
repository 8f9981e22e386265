"""L1 and group penalties on the factors of two or more units, and the removal of those at zero.

A penalty's corner at 0 is rounded within a small radius (its Moreau envelope), so that L-BFGS can
take it. A weight ends inside that radius just where the data pulls on it less than the penalty
does, which is the lasso's own condition for a zero.
"""

import numpy as np

from pgmbm.ir.adjacency import unit_scopes
from pgmbm.ir.arguments import Array
from pgmbm.ir.factors import distinct_rows
from pgmbm.ir.model import Model, assemble
from pgmbm.ir.parameters import parameters, split, with_parameters

_RADIUS = 1e-3


class Sparsity:
    def __init__(self, model: Model, l1: float, group: float) -> None:
        self._l1, self._group = l1, group
        #: For each parameter, a number for the set of units that it joins; -1 if it is spared.
        sets, first = np.full(model.n_parameters, -1), 0
        groups = list(
            zip(model.factor_groups, unit_scopes(model), split(model, sets)[0], strict=True)
        )
        for order in {factors.order for factors in model.factor_groups} - {1}:
            alike = [each for each in groups if each[0].order == order]
            numbers = first + distinct_rows(np.concatenate([each[1] for each in alike]))[1]
            first = numbers.max() + 1
            for factors, _, part in alike:
                own, numbers = np.split(numbers, [len(factors)])
                part.T[:] = np.where(factors.frozen, -1, own)
        self._places = np.flatnonzero((sets >= 0) & np.isfinite(parameters(model)))
        self._sets = sets[self._places]

    def _lengths(self, weights: Array) -> Array:
        return np.sqrt(np.bincount(self._sets, weights**2))

    def at(self, vector: Array) -> tuple[float, Array]:
        """The penalty and its gradient."""
        weights = vector[self._places]
        sizes, lengths = np.abs(weights), self._lengths(weights)
        slope = np.zeros(len(vector))
        slope[self._places] = weights * (
            self._l1 / np.maximum(sizes, _RADIUS)
            + self._group / np.maximum(lengths, _RADIUS)[self._sets]
        )
        return self._l1 * _rounded(sizes) + self._group * _rounded(lengths), slope

    def without_zeros(self, model: Model) -> Model:
        """A table stays while any of its entries does."""
        vector = parameters(model)
        weights, is_zero = vector[self._places], np.zeros(len(vector), bool)
        if self._l1:
            is_zero[self._places] |= np.abs(weights) < _RADIUS
        if self._group:
            is_zero[self._places] |= (self._lengths(weights) < _RADIUS)[self._sets]
        model = with_parameters(model, np.where(is_zero, 0, vector))
        kept = [
            group.take(np.flatnonzero(~part.reshape(len(group), -1).all(axis=1)))
            for group, part in zip(model.factor_groups, split(model, is_zero)[0], strict=True)
        ]
        cut = len(model.products)
        return assemble(model.units, kept[:cut], kept[cut:], model.offset, model.notes)


def _rounded(sizes: Array) -> float:
    return float(np.where(sizes < _RADIUS, sizes**2 / (2 * _RADIUS), sizes - _RADIUS / 2).sum())
