"""The search for the largest coefficients of one order.

With S(A) the log weight of the reference once the changes A are made and the hidden units are
summed out, the coefficient of a set M is the sum of (-1)^(|M| - |A|) S(A) over its subsets A.
"""

import itertools
from typing import NamedTuple

import numpy as np

from pgmbm.infer import exact
from pgmbm.infer.interactions.changes import NONE, Changes, Monomials
from pgmbm.infer.interactions.hubs import Hubs
from pgmbm.infer.query import Query
from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import BudgetError
from pgmbm.ir.factors import row_keys
from pgmbm.ir.rows import row_chunks
from pgmbm.ir.units import Role

#: Seconds for one hub's part of one set, when totals have a table and when they must be sorted.
_TABLE_SECONDS, _SORT_SECONDS = 4e-8, 4e-7
_MAX_TABLE = 2**25
#: The shares of the budget for a complete search of one order, and for one that cannot be.
_COMPLETE_SHARE, _PARTIAL_SHARE = 0.5, 0.05
#: Of a partial search, this many candidates are computed in full for each one that is wanted.
_SHORTLIST = 5
#: Differences of sums are noise below this.
_ROUNDING = 1e-10


class Found(NamedTuple):
    #: (n, order) changes, the strongest set first.
    sets: Array
    coefficients: Array
    is_complete: bool


class Search:
    def __init__(
        self, query: Query, changes: Changes, monomials: Monomials, hubs: Hubs, *, every_state: bool
    ) -> None:
        self._query, self._changes, self._hubs = query, changes, hubs
        self._direct = monomials.take(monomials.hidden == NONE)
        self._units = query.model.units
        #: The most changes of one column that compete for a single place in the answer.
        self._rivals = 1 if every_state else int(np.bincount(changes.unit).max(initial=1))

    def strongest(self, order: int, count: int) -> Found:
        direct = self._direct.take(self._direct.size == order)
        sets, weights = _summed(direct.changes[:, :order], direct.weights)
        if self._hubs.fields is None:
            sets, is_complete = self._candidates(sets[np.argsort(-np.abs(weights))])
            return Found(*self._top(sets, self._coefficients(sets), count), is_complete)
        has_table = len(self._changes) ** order <= _MAX_TABLE
        each = _TABLE_SECONDS * (order - 1) ** 2 if has_table else _SORT_SECONDS
        keep, is_complete = self._reach(order, each)
        sets, totals = self._totals(sets, weights, keep, has_table)
        if not is_complete:
            sets = self._top(sets, totals, _SHORTLIST * max(count, 10))[0]
            totals = self._coefficients(sets)
        return Found(*self._top(sets, totals, count), is_complete)

    def _reach(self, order: int, seconds_each: float) -> tuple[int, bool]:
        """How many of each hub's changes to combine, and whether that is all of them."""
        hubs, limit = self._hubs, self._query.runtime.budget.seconds / seconds_each
        everything = max(order, int(hubs.degrees.max(initial=0)))
        if hubs.count(order, everything) <= _COMPLETE_SHARE * limit:
            return everything, True
        keep = hubs.most_within(order, _PARTIAL_SHARE * limit)
        return keep, keep == everything

    def _totals(
        self, sets: Array, weights: Array, keep: int, has_table: bool
    ) -> tuple[Array, Array]:
        """Add the hubs' contributions to the direct weights of these sets."""
        order = sets.shape[1]
        contributions = self._hubs.contributions(order, keep)
        if has_table:
            table = np.zeros((len(self._changes),) * order)
            table[*sets.T] = weights
            for axes, grid in contributions:
                keys = sum(axis * len(table) ** power for power, axis in enumerate(axes[::-1]))
                np.add.at(table.reshape(-1), np.ravel(keys), grid.ravel())
            return np.argwhere(table), table[table != 0]
        parts = [(sets, weights)]
        for axes, grid in contributions:
            is_used = grid != 0
            members = [np.broadcast_to(axis, grid.shape)[is_used] for axis in axes]
            parts.append((np.column_stack(members), grid[is_used]))
        return _summed(*map(np.concatenate, zip(*parts, strict=True)))

    def _candidates(self, direct: Array) -> tuple[Array, bool]:
        """The sets that may have a coefficient, or as many as the exact engine has time for."""
        order, rows = direct.shape[1], 64
        row_seconds = self._engine(rows).cost.seconds / rows + 2e-8 * len(self._units)
        each = 2 * row_seconds + order * _SORT_SECONDS
        keep, is_complete = self._reach(order, each)
        room = int(_COMPLETE_SHARE * self._query.runtime.budget.seconds / each) + 1
        sets = np.concatenate([direct[:room], *self._hubs.sets(order, keep)])
        sets = _summed(sets, np.zeros(len(sets)))[0]
        return sets[self._is_meaningful(sets)], is_complete and len(direct) <= room

    def _coefficients(self, sets: Array) -> Array:
        order, totals = sets.shape[1], np.zeros(len(sets))
        for size in range(order + 1) if len(sets) else ():
            places = np.array(list(itertools.combinations(range(order), size)), np.int64)
            subsets = sets[:, places].reshape(len(sets) * len(places), size)
            (keys,) = row_keys(subsets)
            _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
            scores = self._scores(subsets[first])[inverse].reshape(len(sets), -1)
            totals += (-1) ** (order - size) * scores.sum(axis=1)
        return totals

    def _scores(self, sets: Array) -> Array:
        observed, parameters = self._units.observed, self._query.parameters
        chunks = list(row_chunks(len(sets), len(self._units)))
        rows = (self._changes.states(sets[chunk])[:, observed] for chunk in chunks)
        engine = self._engine(chunks[0].stop)
        return np.concatenate([exact.log_partition(engine, parameters, some) for some in rows])

    def _engine(self, n_rows: int) -> exact.Engine:
        try:
            return self._query.runtime.engine(self._query.model, self._units.observed, n_rows)
        except BudgetError as error:
            cost = str(error).partition(". Give")[0]
            raise BudgetError(
                f"interactions need the hidden units summed out exactly, but these are joined to "
                f"each other and {cost}. Give a larger budget"
            ) from None

    def _is_meaningful(self, sets: Array) -> Array:
        """A column has one value at a time, and what inputs do alone is normalised away."""
        units = self._changes.unit[sets]
        has_visible = (self._units.role[units] == Role.VISIBLE).any(axis=1)
        return has_visible & (units[:, 1:] != units[:, :-1]).all(axis=1)

    def _top(self, sets: Array, coefficients: Array, count: int) -> tuple[Array, Array]:
        sizes = np.abs(coefficients) * self._is_meaningful(sets)
        enough = count * self._rivals ** sets.shape[1]
        least = np.partition(sizes, -enough)[-enough] if len(sizes) > enough else 0
        rows = np.flatnonzero(sizes >= max(least, _ROUNDING))
        rows = rows[np.argsort(-sizes[rows], kind="stable")]
        if self._rivals > 1:
            (keys,) = row_keys(self._changes.unit[sets[rows]])
            rows = rows[np.sort(np.unique(keys, return_index=True)[1])]
        return sets[rows[:count]], coefficients[rows[:count]]


def _summed(sets: Array, weights: Array) -> tuple[Array, Array]:
    """The distinct sets, and the total weight of each."""
    (keys,) = row_keys(sets)
    order = np.argsort(keys)
    starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
    return sets[order[starts]], np.add.reduceat(weights[order], starts)
