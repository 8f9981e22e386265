"""Batches of units in the array of chains, their fields, and their conditional distributions."""

from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from pgmbm.backends import dense
from pgmbm.backends.interface import BaseDistribution
from pgmbm.ir.arguments import Array
from pgmbm.ir.parameters import products_at
from pgmbm.ir.rows import row_chunks
from pgmbm.ir.unit_types import Binary, TwoState, UnitType
from pgmbm.lower.layout import Layout
from pgmbm.lower.plan import Incidences, Plan


class Fields:
    """Computes the rows that belong to `units`, which must not share a factor."""

    def __init__(self, plan: Plan, units: Array) -> None:
        layout = plan.layout
        is_mine = layout.rows_of(units)
        self.rows = np.flatnonzero(is_mine)
        #: Where each of the layout's rows stands among this colour's.
        self.place = np.cumsum(is_mine) - 1
        self._dense, self._feeds = dense.Products(layout.blocks), dense.feeds(layout, units)
        pairs, *higher = plan.incidences(units)
        self._pairs = self._matrix(pairs, pairs.others[:, 0], layout.n_rows), pairs.parameter
        self._higher = [
            (self._matrix(part, np.arange(len(part.target)), len(part.target)), part)
            for part in higher
            if len(part.target)
        ]

    def _matrix(self, incidences: Incidences, columns: Array, width: int) -> csr_array:
        starts = np.append(np.searchsorted(incidences.target, self.rows), len(columns))
        data = np.zeros(len(columns), np.float32)
        return csr_array((data, columns, starts), shape=(len(self.rows), width))

    def __call__(self, weights: Array, values: Array) -> Array:
        """(layout's rows, chains) values -> (this colour's rows, chains) fields."""
        matrix, parameter = self._pairs
        matrix.data = weights[parameter]
        fields = matrix @ values
        for matrix, part in self._higher:
            matrix.data = weights[part.parameter]
            for chains in row_chunks(values.shape[1], len(part.target)):
                fields[:, chains] += matrix @ products_at(values[:, chains], part.others)
        if self._feeds:
            from_blocks = np.zeros(values.shape, weights.dtype)
            self._dense.fill_fields(self._feeds, weights, values, from_blocks)
            fields += from_blocks[self.rows]
        return fields


class Selection:
    """Some rows of a 2-d array, by an index of any shape. Without gaps, they are not copied."""

    def __init__(self, index: Array) -> None:
        flat, self._shape = index.ravel(), index.shape
        self._which = slice(flat[0], flat[-1] + 1) if (np.diff(flat) == 1).all() else flat

    def of(self, array: Array) -> Array:
        return array[self._which].reshape(*self._shape, array.shape[1])

    def put(self, array: Array, new: Array) -> None:
        array[self._which] = new.reshape(len(new) * new.shape[1], array.shape[1])


class Cohort(NamedTuple):
    """A `Batch` of units, with its place in a layout."""

    type: UnitType
    units: Array
    slots: Array
    rows: Selection
    #: Each unit's first indicator row, or 0; None if no unit has one.
    indicator: Array | None

    def store(self, values: Array, new: Array) -> None:
        self.rows.put(values, new)
        if self.indicator is not None and isinstance(self.type, TwoState):
            has_one = self.indicator > 0
            high = (new[has_one, 0] - self.type.low) / self.type.span
            values[self.indicator[has_one]] = 1 - high
            values[self.indicator[has_one] + 1] = high


def cohorts(layout: Layout, units: Array) -> list[Cohort]:
    found = []
    for batch in layout.units.batches(units):
        indicator = layout.indicator[batch.units]
        found.append(Cohort(*batch, Selection(batch.slots), indicator if indicator.any() else None))
    return found


class Site(NamedTuple):
    """A cohort and its conditional: exp(constant + field . x - precision x^2 / 2)."""

    cohort: Cohort
    field: Array
    precision: Any
    constant: Any

    def tempered(self, beta: Any, start: BaseDistribution | None) -> "Site":
        if start is None and isinstance(beta, float) and beta == 1:
            return self
        field, precision = beta * self.field, beta * self.precision
        if start is not None:
            if (own := self._own(start.field)).any():
                field += (1 - beta) * own
            if self.cohort.type.is_real:
                precision = precision + (1 - beta) * self._own(start.precision)
        return Site(self.cohort, field, precision, beta * self.constant)

    def log_normalisers(self) -> Array:
        # A Gaussian's grows as the square of its mean, which float32 cannot take differences of.
        field = self.field.astype(float) if self.cohort.type.is_real else self.field
        return self.cohort.type.log_normaliser(field, self.precision) + self.constant

    def gain(self, before: float, beta: float, start: BaseDistribution, means: Array) -> Array:
        """What each chain's log normalisers gain from `before` to `beta`, which gives `means`.

        A binary unit whose field rises by d gains -log(1 + mean (exp(-d) - 1)). That is half the
        work of two normalisers, but loses digits unless d is small.
        """
        if isinstance(self.cohort.type, Binary) and self.cohort.indicator is None:
            own = self._own(start.field)
            falls = (before - beta) * (self.field - own if own.any() else self.field)
            if max(falls.max(), -falls.min()) < 1:
                np.multiply(np.expm1(falls, out=falls), means, out=falls)
                return -np.log1p(falls, out=falls).sum(axis=(0, 1), dtype=float)
        now, then = self.tempered(beta, start), self.tempered(before, start)
        return (now.log_normalisers() - then.log_normalisers()).sum(axis=0, dtype=float)

    def _own(self, by_slot: Array) -> Array:
        return self.cohort.rows.of(by_slot[:, None]).astype(self.field.dtype)
