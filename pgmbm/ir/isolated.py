"""Visible bits that share no factor with another unit, as most columns of wide sparse data do.

The distribution is a product of theirs and that of the other units, the *core*. Their part of a
sum, a draw or a fit has a closed form that reads only the stored entries of sparse rows, so no
chain need hold them.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from pgmbm.ir.adjacency import unit_scopes
from pgmbm.ir.arguments import Array
from pgmbm.ir.condition import condition
from pgmbm.ir.factors import Factors
from pgmbm.ir.model import Model, assemble
from pgmbm.ir.moments import column_moments
from pgmbm.ir.rows import Rows, SparseRows, chunks, columns_of, sparse_rows
from pgmbm.ir.units import Role

#: Fewer are not worth a copy of the model.
FEWEST = 1000
#: What a column's count gives up to the columns that are yet to be seen. It is the usual value.
_DISCOUNT = 0.75


@dataclass(frozen=True)
class Isolated:
    model: Model
    #: Over the model's units.
    mask: Array
    biases: Array

    @cached_property
    def core(self) -> Model:
        return condition(self.model, np.flatnonzero(self.mask), np.zeros(len(self.biases)))

    @cached_property
    def log_z(self) -> float:
        return float(self._log_sums.sum())

    def core_rows(self, rows: Rows) -> Rows:
        return _columns(rows, ~self._is_column)

    def core_evidence(self, clamped: Array, row: Array) -> tuple[Array, Array]:
        is_kept = ~self.mask[clamped]
        return (np.cumsum(~self.mask) - 1)[clamped[is_kept]], row[:, is_kept]

    def log_weights(self, rows: Rows) -> Array:
        """Their part of the log-weight of each row of the observed units. A gap is summed out."""
        biases, log_sums = np.zeros((2, len(self._is_column)))
        biases[self._is_column], log_sums[self._is_column] = self.biases, self._log_sums
        parts = (given @ biases + gaps @ log_sums for given, gaps in _given_and_gaps(rows))
        return np.concatenate([np.empty(0), *parts])

    def log_z_given(self, clamped: Array, row: Array) -> float:
        is_own = self.mask[clamped]
        own = (np.cumsum(self.mask) - 1)[clamped[is_own]]
        return self.log_z + float((row[0, is_own] * self.biases[own] - self._log_sums[own]).sum())

    def drawn_around(self, core_states: Array, rng: np.random.Generator) -> Array:
        states = np.empty((len(core_states), len(self.mask)), core_states.dtype)
        states[:, ~self.mask], rates = core_states, self._rates
        for state in states:
            state[self.mask] = rng.random(len(rates)) < rates
        return states

    def fitted(self, rows: Rows, weights: Array) -> "Isolated":
        """With biases by absolute discounting (Ney, Essen and Kneser 1994), for weights of mean 1.

        Draws then hold as many ones as rows do. Half a count for every column, which serves narrow
        data, would add 500,000 ones to a million columns.
        """
        mass, mean, _ = column_moments(_columns(rows, self._is_column), weights)
        ones = mass * np.nan_to_num(mean)
        given_up = np.minimum(ones, _DISCOUNT)
        ones += (given_up.sum() + _DISCOUNT / 2) / (len(ones) + 1) - given_up
        return replace(self, biases=np.log(ones) - np.log(np.maximum(mass - ones, 0.5)))

    def joined(self, core: Model) -> Model:
        """The whole model with these biases, and with other weights and sigmas for its core."""
        units, kept = self.model.units, np.flatnonzero(~self.mask)
        slots, own = units.slots(kept), units.first_slot[self.mask]
        products = [group.with_index(slots[group.index]) for group in core.products.values()]
        tables = [group.with_index(kept[group.index]) for group in core.table_groups]
        sigma = units.sigma.copy()
        sigma[kept] = core.units.sigma

        def widened(known: Array) -> Array:
            whole = np.empty((units.n_slots, known.shape[1]))
            whole[slots], whole[own] = known, self._rates[:, None]
            return whole

        notes = core.notes.by_slot(widened)
        if notes.base_rates is not None:
            notes.base_rates[own, 1] *= 1 - self._rates
        products.append(Factors.of(own[:, None], self.biases))
        return assemble(units.with_columns(sigma=sigma), products, tables, core.offset, notes)

    @cached_property
    def _is_column(self) -> Array:
        return self.mask[self.model.units.observed]

    @cached_property
    def _log_sums(self) -> Array:
        return np.logaddexp(0, self.biases)

    @property
    def _rates(self) -> Array:
        return np.exp(self.biases - self._log_sums)


def isolated(model: Model) -> Isolated | None:
    """None unless they are many, and most of the units. Each has a bias, which is free to move."""
    units, biases = model.units, model.products.get(1)
    if len(units) <= FEWEST or biases is None or len(model.linear):
        return None
    if model.symbols or model.notes.ties is not None:
        return None
    is_visible, mask = units.role == Role.VISIBLE, np.zeros(len(units), bool)
    owners = units.slot_unit[biases.index[:, 0]]
    mask[owners[~biases.frozen]] = True
    mask &= is_visible & units.is_bit
    for group, scopes in zip(model.factor_groups, unit_scopes(model), strict=True):
        if group is not biases:
            mask[scopes] = False
    if mask.sum() < max(FEWEST, len(units) / 2) or not (is_visible & ~mask).any():
        return None
    return Isolated(model, mask, biases.weights[mask[owners]])


def _columns(rows: Rows, mask: Array) -> Rows:
    if isinstance(rows, SparseRows):
        return sparse_rows(rows.matrix[:, np.flatnonzero(mask)])
    return columns_of(rows, mask)


def _given_and_gaps(rows: Rows) -> Iterator[tuple[Any, Any]]:
    """For runs of rows: their values with 0 for a gap, and a mask of the gaps."""
    if not isinstance(rows, SparseRows):
        yield from ((np.nan_to_num(chunk), np.isnan(chunk)) for chunk in chunks(rows))
        return
    matrix = rows.matrix
    given, gaps = (
        type(matrix)((values, matrix.indices, matrix.indptr), matrix.shape)
        for values in (np.nan_to_num(matrix.data), np.isnan(matrix.data))
    )
    yield given, gaps
