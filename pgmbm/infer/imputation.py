"""The posterior of each missing cell, and rows with those cells filled in."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from pgmbm.infer.draws import draw, sampler_for
from pgmbm.infer.estimate import Estimate
from pgmbm.infer.fractions import refuse_fractions_in_tables
from pgmbm.infer.patterns import solved
from pgmbm.infer.posteriors import posterior_means
from pgmbm.infer.prediction import modes, warn_if_sampled
from pgmbm.infer.query import Query
from pgmbm.ir.arguments import Array
from pgmbm.ir.data import observed_rows
from pgmbm.ir.errors import one_of, warn
from pgmbm.ir.unit_types import Kind
from pgmbm.ir.units import Units

FILLS = ("mode", "mean", "draw")
#: Spare chains stand in for one that breaks a hard constraint.
_CHAINS, _BURN_IN = 4, 200


@dataclass(frozen=True, eq=False)
class Imputation:
    #: (rows, observed units), with the given cells as they were.
    rows: Array
    #: The rows as they were given, and the observed units.
    given: Array
    columns: Units
    #: Of the rows and columns that have a NaN: what `posterior_means` gives.
    means: Estimate[Array]

    @property
    def method(self) -> str:
        return self.means.method

    @property
    def exact(self) -> bool:
        return self.means.exact

    @property
    def warnings(self) -> tuple[str, ...]:
        return self.means.warnings

    def announced(self) -> Self:
        self.means.announced()
        return self

    def posterior(self, column: int) -> Array:
        """(rows, states) probabilities, or a Gaussian's (rows, 2) mean and variance."""
        cells, kind = self.given[:, column], self.columns.kind[column]
        if kind == Kind.GAUSSIAN:
            found = np.column_stack([cells, np.zeros(len(cells))])
        else:
            found = self.columns.take(np.array([column])).slot_values(cells[:, None])
        if (is_missing := np.isnan(cells)).any():
            in_rows, in_columns, own = self._gaps
            unit = np.count_nonzero(in_columns[:column])
            places = own.slots(np.array([unit]))
            if kind == Kind.GAUSSIAN:
                places = np.append(places, own.n_slots + np.searchsorted(own.gaussians, unit))
            found[is_missing] = self.means.value[np.ix_(is_missing[in_rows], places)]
        if kind in (Kind.BINARY, Kind.SPIN):
            high = (found + 1) / 2 if kind == Kind.SPIN else found
            found = np.hstack([1 - high, high])
        return found if kind == Kind.GAUSSIAN else found.clip(0, 1)

    @cached_property
    def stderr(self) -> Array:
        """Each cell's largest Monte Carlo error, in a probability or in a Gaussian's mean."""
        (in_rows, in_columns, own), found = self._gaps, np.zeros(self.given.shape)
        if len(own):
            errors = np.maximum.reduceat(self.means.stderr[:, : own.n_slots], own.first_slot, 1)
            found[np.ix_(in_rows, in_columns)] = errors / np.where(own.kind == Kind.SPIN, 2, 1)
        return found * np.isnan(self.given)

    @cached_property
    def _gaps(self) -> tuple[Array, Array, Units]:
        in_rows, in_columns = _with_gaps(self.given)
        return in_rows, in_columns, self.columns.take(in_columns)


def impute(query: Query, data: Any, how: str) -> Imputation:
    """Modes and means are each cell's own, so only draws are sure to keep hard constraints.

    A categorical unit has no mean, and takes its mode.
    """
    units, given = query.model.units, _checked(query, data, how)
    in_rows, in_columns = _with_gaps(given)
    own, columns = units.take(units.observed[in_columns]), units.take(units.observed)
    means = posterior_means(query, given[in_rows], units.observed[in_columns])
    if how == "draw":
        return Imputation(_drawn(query, given), given, columns, means)
    fills, filled = modes(own, means.value), given.copy()
    if how == "mean":
        fills = np.where(own.kind == Kind.CATEGORICAL, fills, means.value[:, own.first_slot])
    filled[np.ix_(in_rows, in_columns)] = fills
    return Imputation(np.where(np.isnan(given), filled, given), given, columns, means)


def fill(query: Query, data: Any, how: str) -> Array:
    """The rows of `impute` alone."""
    if how == "draw":
        return _drawn(query, _checked(query, data, how))
    found = impute(query, data, how)
    warn_if_sampled(query, found.means)
    return found.rows


def _checked(query: Query, data: Any, how: str) -> Array:
    one_of("way to fill", how, FILLS)
    units = query.model.units
    rows = observed_rows(units, data, fractions=True, missing=True).astype(float)
    refuse_fractions_in_tables(query.model, units.observed, rows)
    return rows


def _with_gaps(rows: Array) -> tuple[Array, Array]:
    """Masks of the rows and of the columns that hold a NaN."""
    is_missing = np.isnan(rows)
    return np.asarray(is_missing.any(axis=1)), np.asarray(is_missing.any(axis=0))


def _drawn(query: Query, given: Array) -> Array:
    filled, incomplete = given.copy(), np.flatnonzero(_with_gaps(given)[0])
    for numbers, found in solved(
        query, given[incomplete], lambda gaps, some: gaps.draw(query.parameters, some, query.rng)
    ):
        some = incomplete[numbers]
        filled[some] = _from_chains(query, given[some]) if found is None else found
    return filled


def _from_chains(query: Query, rows: Array) -> Array:
    units, found = query.model.units, np.empty(rows.shape)
    each = query.effort.chains or (_CHAINS if np.isinf(query.parameters).any() else 1)
    sampler = sampler_for(query, units.observed, each * len(rows), 1, rows)
    complaints = list[str]()
    for some in sampler.row_groups(len(rows), each):
        draws = draw(sampler, rows[some], each, 1, 1, burn_in=_BURN_IN)
        found[some] = units.values_from_slots(draws.slots[0, :, 0])[:, units.observed]
        complaints += draws.complaints
    for complaint in complaints[:1]:
        warn(complaint)
    return np.where(np.isnan(rows), found, rows)
