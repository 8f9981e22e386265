"""Rows with missing values: exact inference where it fits, and the rest left to sampling.

`solved` gives each pattern of missing cells its own plan, or if they are many, tries one for all.
In that plan, what a row gives becomes the value of further input units. In every product, the slot
x of a *gated* unit is replaced by g + m x, where g is the given value or 0, and m is 1 if it is
missing. A unit of a table is instead *pinned* by one more table, which forbids all but its given
state. Either way the unit stays free, so a row costs as much as if all such cells were missing.
A narrow model of tables alone needs neither: there each row pays only for its own gaps.
"""

from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from pgmbm.infer import exact
from pgmbm.infer.gaps import GapEngine
from pgmbm.infer.query import Query
from pgmbm.infer.runtime import Runtime
from pgmbm.ir.arguments import Array
from pgmbm.ir.condition import ImpossibleEvidenceError
from pgmbm.ir.errors import BudgetError
from pgmbm.ir.factors import Factors, canonical
from pgmbm.ir.model import Model
from pgmbm.ir.parameters import parameters, split, with_parameters
from pgmbm.ir.rows import Rows, chunks, columns_of, count_missing, has_missing, row_chunks, take
from pgmbm.ir.units import Group, Unit, Units

_MAX_PRODUCTS = 2**22


class MaskedEngine:
    """The queries of `infer.exact`, for the model's own parameters and its observed columns.

    They serve any `n_rows` of `rows` at a time. `BudgetError` is raised if that is too costly.
    """

    def __init__(
        self, model: Model, rows: Rows, runtime: Runtime, n_rows: int, repeats: int = 1
    ) -> None:
        units, counts = model.units, count_missing(rows)
        self._model, self._is_full = model, counts == 0
        clamped = units.observed[self._is_full]
        # The same sum without the gates is quicker to plan, and so to refuse.
        self.engine = runtime.engine(model, clamped, n_rows, repeats)
        is_incomplete = (counts > 0) & (counts < len(rows))
        tabled = [group.index.ravel() for group in model.table_groups]
        in_table = np.isin(units.observed, np.concatenate([np.empty(0, int), *tabled]))
        self._is_gated, self._is_pinned = is_incomplete & ~in_table, is_incomplete & in_table
        self._gated, self._pinned = units.observed[self._is_gated], units.observed[self._is_pinned]
        self._gated_units, self._pinned_units = units.take(self._gated), units.take(self._pinned)
        is_real = self._gated_units.is_real
        self._real_columns = np.flatnonzero(self._is_gated)[is_real]
        self._real_places = np.searchsorted(units.gaussians, self._gated[is_real])
        self._sources: Array | None = None
        if is_incomplete.any():
            extended, self._sources = _extended(model, self._gated, self._pinned)
            extended = with_parameters(extended, self._parameters(parameters(model)))
            clamped = np.append(clamped, np.arange(model.n_units, extended.n_units))
            self.engine = runtime.engine(extended, clamped, n_rows, repeats)

    def log_partition(self, parameters: Array, rows: Array) -> Array:
        found = exact.log_partition(self.engine, self._parameters(parameters), self._values(rows))
        return found + self._correction(parameters, rows)

    def moments(self, parameters: Array, rows: Array, row_weights: Array) -> tuple[Array, Array]:
        arguments = (self._parameters(parameters), self._values(rows), row_weights)
        log_z, moments = exact.moments(self.engine, *arguments)
        if self._sources is not None:
            moments = np.bincount(self._sources, moments, len(parameters) + 2)[:-2].astype(float)
            squares = self._model.n_parameters + self._real_places
            excess = rows[:, self._real_columns].astype(float) ** 2 + 0.5 / parameters[squares]
            moments[squares] += row_weights @ np.nan_to_num(excess)
        return log_z + self._correction(parameters, rows), moments

    def marginals(self, parameters: Array, rows: Array) -> tuple[Array, Array]:
        units, gated = self._model.units, self._gated_units
        arguments = (self._parameters(parameters), self._values(rows))
        means, variances = exact.marginals(self.engine, *arguments)
        slots, cells = units.slots(self._gated), rows[:, self._is_gated]
        is_missing = np.isnan(cells)[:, gated.slot_unit]
        means[:, slots] = np.where(is_missing, means[:, slots], gated.slot_values(cells))
        variances[:, self._real_places] *= np.isnan(rows[:, self._real_columns])
        return means[:, : units.n_slots], variances

    def draw(self, parameters: Array, rows: Array, rng: np.random.Generator) -> Array:
        """The rows, each with its missing cells from one joint draw."""
        states = exact.sample(self.engine, self._parameters(parameters), self._values(rows), 1, rng)
        return np.where(np.isnan(rows), states[:, 0, self._model.units.observed], rows)

    def _parameters(self, parameters: Array) -> Array:
        if self._sources is None:
            return parameters
        return np.append(parameters, [0, -np.inf])[self._sources]

    def _values(self, rows: Array) -> Array:
        full = rows if self._is_full.all() else rows[:, self._is_full]
        if self._sources is None:
            return full
        gated, pinned, pins = rows[:, self._is_gated], rows[:, self._is_pinned], self._pinned_units
        given = np.nan_to_num(self._gated_units.slot_values(gated))
        states = np.where(np.isnan(pinned), pins.n_states, np.maximum(pinned, 0))
        return np.hstack([full, given, np.isnan(gated), states], dtype=float)

    def _correction(self, parameters: Array, rows: Array) -> Array:
        """Where its value is given, a gated unit is summed on its own, and a square is left out."""
        counts = np.maximum(self._gated_units.n_states, 1)
        squares = parameters[self._model.n_parameters + self._real_places]
        real = rows[:, self._real_columns].astype(float) ** 2 * squares
        real -= np.log(-np.pi / squares) / 2
        return np.nansum(real, axis=1) - ~np.isnan(rows[:, self._is_gated]) @ np.log(counts)


def _extended(model: Model, gated: Array, pinned: Array) -> tuple[Model, Array]:
    """The structure with the new inputs, and the place of each parameter among the model's own.

    The two places past the model's last stand for 0 and -inf.
    """
    units, slots, n_states = model.units, model.units.slots(gated), model.units.n_states[pinned]
    pins = Units.uniform(Group("pin"), Unit("categorical", "input", 1), len(pinned))
    inputs = [
        Units.uniform(Group("given"), Unit("gaussian", "input"), len(slots)),
        Units.uniform(Group("missing"), Unit("binary", "input"), len(gated)),
        pins.with_columns(n_states=n_states + 1),
    ]
    given, gate = np.full((2, units.n_slots), -1)
    given[slots] = units.n_slots + np.arange(len(slots))
    gate[slots] = units.n_slots + len(slots) + units.take(gated).slot_unit
    count = sum((2.0 ** (gate[g.index] >= 0).sum(axis=1)).sum() for g in model.products.values())
    if count > _MAX_PRODUCTS:
        raise BudgetError(f"one plan for all these missing cells would have {count:.3g} factors")

    # Each factor carries its place as its weight through the sorting.
    n_places = model.n_parameters + len(units.gaussians)
    numbered, squares = split(model, np.arange(n_places, dtype=float))
    groups = [g.with_weights(w) for g, w in zip(model.factor_groups, numbered, strict=True)]
    n_orders = len(model.products)
    products = [part for group in groups[:n_orders] for part in _gated(group, given, gate)]
    tables, pin_units = groups[n_orders:], len(units) + len(slots) + len(gated)
    for size in np.unique(n_states).tolist():
        which = np.flatnonzero(n_states == size)
        is_forbidden = np.hstack([1 - np.eye(size), np.zeros((size, 1))])
        entries = np.tile(n_places + is_forbidden, (len(which), 1, 1))
        tables.append(Factors.of(np.column_stack([pinned[which], pin_units + which]), entries))
    all_units = Units.concatenate([units, *inputs])
    extended = Model(all_units, model.offset, *canonical(all_units, products, tables)[1:])
    places = np.append(parameters(extended)[: extended.n_parameters], squares)
    return extended, places.astype(np.int64)


def _gated(group: Factors, given: Array, gate: Array) -> Iterator[Factors]:
    """Multiply out x = given + gate x in each place of each product."""
    index, weights, order = np.hstack([group.index, gate[group.index]]), group.weights, group.order
    for place in range(order):
        moved = np.flatnonzero(index[:, order + place] >= 0)
        copies = index[moved]
        copies[:, place], copies[:, order + place] = given[copies[:, place]], -1
        index, weights = np.concatenate([index, copies]), np.append(weights, weights[moved])
    return Factors.of(index, weights).keeping(index >= 0)


T = TypeVar("T")

#: Up to this many patterns, each has a plan and a whole budget of its own.
_FEW = 8
#: With more, sampling them all at once is quick, so "auto" spends only this share of the budget
#: on exact sums, and none if a pattern's part would not pay for its planning.
_SHARE, _PLANNING_SECONDS = 0.25, 0.02


def by_missing_pattern(rows: Rows) -> tuple[Array, list[Array]]:
    """The numbers of the complete rows, and of the rows with each pattern of NaN."""
    if not has_missing(rows):
        return np.arange(len(rows)), []
    packed = np.concatenate([np.packbits(np.isnan(chunk), axis=1) for chunk in chunks(rows)])
    keys = np.ascontiguousarray(packed).view(f"V{packed.shape[1]}").ravel()
    group = np.unique(keys, return_inverse=True)[1]
    members = np.split(np.argsort(group, kind="stable"), np.bincount(group).cumsum()[:-1])
    has_complete = not packed[members[0][0]].any()
    return (members[0], members[1:]) if has_complete else (np.empty(0, np.int64), members)


def ever_given(clamped: Array, rows: Rows) -> tuple[Array, Rows]:
    """The clamped units that some row gives, and their columns."""
    mask = count_missing(rows) < len(rows)
    return clamped[mask], columns_of(rows, mask)


def solved(
    query: Query,
    rows: Rows,
    solve: Callable[[MaskedEngine, Array], T],
    *,
    skip_complete: bool = False,
    needs_moments: bool = False,
) -> Iterator[tuple[Array, T | None]]:
    """Row numbers, each with the exact result for those rows, or None if they are to be sampled.

    At most two sets are left to sampling: the complete rows, and the others.
    """
    complete, patterns = by_missing_pattern(rows)
    attempt = partial(_attempt, query, rows, solve)
    if len(complete) and not skip_complete and not (yield from attempt(complete, 1)):
        yield complete, None
    share, incomplete = 1.0, np.sort(np.concatenate([complete[:0], *patterns]))
    if (
        patterns
        and not needs_moments
        and (engine := GapEngine.if_quick(query, take(rows, incomplete)))
    ):
        yield from attempt(incomplete, share, engine)
        return
    if len(patterns) > _FEW:
        # If an exact answer was asked for, each pattern alone may yet have one.
        with suppress(BudgetError):
            if (yield from attempt(incomplete, _SHARE)):
                return
        share = _SHARE / len(patterns)
        if not query.must_be_exact and share * query.runtime.budget.seconds < _PLANNING_SECONDS:
            yield incomplete, None
            return
    unsolved = []
    for numbers in patterns:
        if not (yield from attempt(numbers, share)):
            unsolved.append(numbers)
    if unsolved:
        yield np.sort(np.concatenate(unsolved)), None


def _attempt(
    query: Query,
    rows: Rows,
    solve: Callable[[MaskedEngine, Array], T],
    numbers: Array,
    share: float,
    engine: Any = None,
) -> Generator[tuple[Array, T], None, bool]:
    """Solve these rows, unless that takes over this share of the time. Returns whether it did."""
    if not query.tries_exact:
        return False
    runtime, rows = query.runtime, take(rows, numbers)
    if query.is_auto:
        seconds = share * runtime.budget.seconds
        runtime = replace(runtime, budget=replace(runtime.budget, seconds=seconds))
    try:
        engine = engine or MaskedEngine(query.model, rows, runtime, len(rows))
        # The first run of rows is the longest, so no later one can be refused.
        for some in row_chunks(len(rows), query.model.units.n_slots // 4):
            yield numbers[some], solve(engine, rows[some])
    except ImpossibleEvidenceError:
        if np.isnan(rows[some]).all():
            raise
        row = numbers[some][engine.log_partition(query.parameters, rows[some]).argmin()]
        raise ImpossibleEvidenceError(
            f"row {row} is impossible: hard constraints forbid every state that agrees with it"
        ) from None
    except BudgetError:
        if query.must_be_exact:
            raise
        return False
    return True
