"""Ordered units: categorical ones whose weights change smoothly from a state to the next."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pgmbm.ir import ties
from pgmbm.ir.arguments import Array, Seed, whole
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.model import Model, require_numeric
from pgmbm.ir.parameters import parameters, with_parameters
from pgmbm.passes.base import Pass


def levels_of(model: Model, named: list[Any] | None) -> dict[int, Array]:
    """{unit: the number that each state stands for}, for those named or ordered by the encoding."""
    units, encoding, found = model.units, model.notes.encoding, {}
    for unit in np.flatnonzero(units.is_one_hot).tolist() if encoding else ():
        if (levels := model.encoding.levels(units.label(unit))) is not None:
            found[unit] = levels
    for unit in units.select(named or []).tolist():
        if not units.is_one_hot[unit]:
            raise InvalidValueError(f"{units.label(unit)!r} is not categorical, so has no order")
        found.setdefault(unit, np.arange(float(units.n_states[unit])))
    return found


@dataclass(frozen=True, kw_only=True)
class TieOrdered(Pass):
    """Tie the weights of an ordered unit's states, so that neighbours share what they learn.

    Along the states, the weights to any other slot lie on a broken line through a few knots, which
    training learns in their place. They start at the knots' local means. Biases, tables and frozen
    products are left as they are.

    Parameters
    ----------
    units : list of labels or groups, optional
        Categorical units whose states are in order. The encoding's columns of numbers, dates and
        scales need not be named.
    knots : int
        2 gives a straight trend, and more let it bend.

    Examples
    --------
    >>> from pgmbm import Model, State, Unit, passes
    >>> terms = {(State("grade", state), "passed"): 0.0 for state in range(9)}
    >>> model = Model.from_terms(terms, units={"grade": Unit("categorical", states=9)})
    >>> len(passes.TieOrdered(units=["grade"], knots=3).apply(model).tied)
    3
    """

    units: list[Any] | None = None
    knots: int = 3

    def __post_init__(self) -> None:
        whole("knots", self.knots, minimum=2)

    def apply(self, model: Model, *, data: Any = None, rng: Seed = None) -> Model:
        require_numeric(model)
        if model.tied:
            raise InvalidValueError("the model has ties already; drop them first, with untied()")
        knot, lean = self._knots(model)
        at, term, share, first = [], list[Array](), [], 0
        for group in model.products.values():
            rows = np.flatnonzero(~group.frozen & np.isfinite(lean[group.index]).any(axis=1))
            if group.order > 1 and len(rows):
                rows, corners, shares = _corners(rows, group.index[rows], knot, lean)
                numbers = np.unique(corners, axis=0, return_inverse=True)[1].ravel()
                term.append(numbers + sum(each.max() + 1 for each in term[-1:]))
                at.append(first + rows)
                share.append(shares)
            first += len(group)
        if not at:
            raise InvalidValueError(
                "no ordered unit of more states than knots has a weight to tie; join the units "
                "first, and name them in `units` unless they are a table's numbers"
            )
        return _tied(model, *map(np.concatenate, (at, term, share)))

    def _knots(self, model: Model) -> tuple[Array, Array]:
        """For each slot, the knot below it, and how far it leans to the next; NaN if not tied.

        A unit's knots take the numbers of its first slots.
        """
        units = model.units
        knot, lean = np.arange(units.n_slots), np.full(units.n_slots, np.nan)
        for unit, levels in levels_of(model, self.units).items():
            if len(levels) > self.knots:
                slots = units.slots(np.array([unit]))
                place = np.linspace(0, self.knots - 1, len(levels))[np.argsort(np.argsort(levels))]
                below = np.minimum(place.astype(int), self.knots - 2)
                knot[slots], lean[slots] = slots[0] + below, place - below
        return knot, lean


def _corners(rows: Array, index: Array, knot: Array, lean: Array) -> tuple[Array, Array, Array]:
    """Each product once for every choice of its slots' knots, with that choice's share in it."""
    corners, leans, shares = knot[index], np.nan_to_num(lean[index]), np.ones(len(rows))
    for column, step in enumerate(np.eye(index.shape[1], dtype=int)):
        shares = np.concatenate([shares * (1 - leans[:, column]), shares * leans[:, column]])
        both = np.tile(rows, 2), np.vstack([corners, corners + step]), np.tile(leans, (2, 1))
        rows, corners, leans, shares = (each[shares > 0] for each in (*both, shares))
    return rows, corners, shares


def _tied(model: Model, at: Array, term: Array, share: Array) -> Model:
    vector = parameters(model)
    values = np.bincount(term, share * vector[at]) / np.bincount(term, share)
    vector[at] = np.bincount(at, share * values[term])[at]
    names = tuple(f"k{number}" for number in range(len(values)))
    found = ties.Ties(names, values, None, ties.keys(model)[at], vector[at], term, share)
    return replace(with_parameters(model, vector), notes=replace(model.notes, ties=found))
