"""The posterior of each missing cell, and rows with those cells filled in."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from pgmbm.infer.estimate import Estimate
from pgmbm.infer.mcmc import markov_chain
from pgmbm.infer.missing import MaskedEngine, solved
from pgmbm.infer.prediction import (
    modes,
    posterior_means,
    refuse_fractions_in_tables,
    warn_if_sampled,
)
from pgmbm.infer.query import Query
from pgmbm.ir.arguments import Array
from pgmbm.ir.data import streamed_rows
from pgmbm.ir.errors import one_of, warn
from pgmbm.ir.rows import FEWER_ROWS, Rows, count_missing, require_room, row_chunks
from pgmbm.ir.units import Units

FILLS = ("mode", "mean", "draw")


@dataclass(frozen=True, eq=False)
class Imputation:
    #: (rows, observed units), with the given cells as they were.
    rows: Array
    #: The rows as they were given, and the observed units.
    given: Array
    columns: Units
    #: What `posterior_means` gives for the columns that have a NaN.
    means: Estimate[Array]

    def posterior(self, column: int) -> Array:
        """(rows, states) probabilities, or a Gaussian's (rows, 2) mean and variance."""
        cells, kind = self.given[:, column], self.columns.type_of(column)
        if kind.is_real:
            found = np.column_stack([cells, np.zeros(len(cells))])
        else:
            found = self.columns.take(np.array([column])).slot_values(cells[:, None])
        if (is_missing := np.isnan(cells)).any():
            is_incomplete, own = self._incomplete
            unit = np.count_nonzero(is_incomplete[:column])
            places = own.slots(np.array([unit]))
            if kind.is_real:
                places = np.append(places, own.n_slots + np.searchsorted(own.gaussians, unit))
            found[is_missing] = self.means.value[np.ix_(is_missing, places)]
        if kind.is_two_state:
            high = (found - kind.low) / (1 - kind.low)
            found = np.hstack([1 - high, high])
        return found if kind.is_real else found.clip(0, 1)

    @cached_property
    def _incomplete(self) -> tuple[Array, Units]:
        is_incomplete = count_missing(self.given) > 0
        return is_incomplete, self.columns.take(is_incomplete)


def impute(query: Query, data: Any, how: str) -> Imputation:
    """Modes and means are each cell's own, so only draws are sure to keep hard constraints.

    A categorical unit has no mean, and takes its mode.
    """
    units, given = query.model.units, _as_floats(_checked(query, data, how))
    is_incomplete, means = _means(query, given)
    filled = (
        _drawn(query, given) if how == "draw" else _filled(units, given, is_incomplete, means, how)
    )
    return Imputation(filled, given, units.take(units.observed), means)


def fill(query: Query, data: Any, how: str) -> Array:
    """The rows of `impute` alone."""
    rows = _checked(query, data, how)
    if how == "draw":
        return _drawn(query, rows)
    is_incomplete, means = _means(query, rows)
    warn_if_sampled(query, means)
    return _filled(query.model.units, rows, is_incomplete, means, how)


def _means(query: Query, rows: Rows) -> tuple[Array, Estimate[Array]]:
    """Which columns have a NaN, and the posterior means of those."""
    is_incomplete = count_missing(rows) > 0
    wanted = query.model.units.observed[is_incomplete]
    return is_incomplete, posterior_means(query, rows, wanted, skip_complete=True)


def _filled(
    units: Units, rows: Rows, is_incomplete: Array, means: Estimate[Array], how: str
) -> Array:
    own, filled = units.take(units.observed[is_incomplete]), _as_floats(rows)
    for some in row_chunks(*means.value.shape):
        given, found = filled[some, is_incomplete], means.value[some]
        fills = modes(own, found)
        if how == "mean":
            fills = np.where(own.is_one_hot, fills, found[:, own.first_slot])
        filled[some, is_incomplete] = np.where(np.isnan(given), fills, given)
    return filled


def _as_floats(rows: Rows) -> Array:
    """A copy, with no other dense one on the way."""
    found = np.empty(rows.shape)
    for some in row_chunks(*rows.shape):
        found[some] = rows[some]
    return found


def _checked(query: Query, data: Any, how: str) -> Rows:
    one_of("way to fill", how, FILLS)
    units = query.model.units
    rows = streamed_rows(units, data, fractions=True, missing=True)
    require_room("impute", rows.shape, 8, FEWER_ROWS)
    refuse_fractions_in_tables(query.model, units.observed, rows)
    return rows


def _drawn(query: Query, given: Rows) -> Array:
    def solve(engine: MaskedEngine, some: Array) -> Array:
        return engine.draw(query.parameters, some, query.rng)

    filled = _as_floats(given)
    for numbers, found in solved(query, given, solve, skip_complete=True):
        filled[numbers] = _from_chains(query, filled[numbers]) if found is None else found
    return filled


def _from_chains(query: Query, rows: Array) -> Array:
    units = query.model.units
    draws = markov_chain(query).sample_each(query, units.observed, rows)
    for warning in draws.warnings:
        warn(warning)
    return np.where(np.isnan(rows), units.values_from_slots(draws.slots)[:, units.observed], rows)
