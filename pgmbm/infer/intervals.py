"""The crudest bounds on a sum, by interval arithmetic, for about the cost of a sweep of each row.

Every factor is given to one of its units. That unit is summed out alone, with the factor's other
units at their best for it, and then at their worst. These are mini-buckets of one unit, so the
bounds meet where no factor joins two free units.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from pgmbm.backends.scipy.exact.solver import finite, log_sum
from pgmbm.ir.arguments import Array
from pgmbm.ir.factors import Factors
from pgmbm.ir.model import Model
from pgmbm.ir.rows import Rows, count_missing, row_chunks
from pgmbm.ir.units import Units
from pgmbm.lower.elimination.cost import ELEMENT_SECONDS

#: BLAS is about this many times faster for each entry than a sparse product.
_OVER_SPARSE = 12


def rounding(n_terms: float, magnitude: Any) -> Any:
    """More than float64 can lose in adding up so many terms, whose sizes total `magnitude`."""
    return (1e-12 + 4 * np.finfo(float).eps * n_terms) * (1 + magnitude)


def slack(model: Model, largest: Any = 1.0) -> Any:
    """`rounding` for any sum over the model, in which no unit's value is beyond `largest`."""
    size = abs(model.offset) + model.units.n_states.sum()
    size += largest**2 * (model.units.sigma[model.units.gaussians] ** -2).sum()
    for group in model.factor_groups:
        size += np.abs(finite(group.weights)).sum() * largest**group.order
    return rounding(model.n_parameters + model.n_units, size)


class _Fields(NamedTuple):
    """Products, as a matrix from the products of their other slots to the slots that own them."""

    owners: Array
    others: Array
    weights: Any
    sizes: Any


def interval_bounds(
    model: Model, clamped: Array, rows: Rows, seconds: float, *, is_max: bool = False
) -> Array:
    """(2, rows) bounds, as in `minibucket.bracket`. They are infinite where a Gaussian is free.

    Tables are read again for each row only if that takes no more than `seconds`.
    """
    units, n_free = model.units, np.full(model.n_units, len(rows))
    n_free[clamped] = count_missing(rows)
    fields = [_fields(units, group, n_free, len(rows)) for group in model.products.values()]
    entries = sum(group.weights.size for group in model.table_groups)
    is_by_row = len(rows) == 1 or len(rows) * entries * ELEMENT_SECONDS <= seconds
    if not is_by_row:
        shared = _table_scores(model, np.full((len(units), 1), np.nan), n_free)
    bounds = np.empty((2, len(rows)))
    width = units.n_states.sum() + sum(len(each.others) for each in fields) + is_by_row * entries
    least_slack = slack(model)
    for some in row_chunks(len(rows), 4 * width + len(units)):
        values = np.full((len(units), some.stop - some.start), np.nan)
        values[clamped] = rows[some].T
        scores = _table_scores(model, values, n_free) if is_by_row else shared
        found = model.offset + sum(_unit_sums(units, values, fields, scores, is_max))
        real = values[units.is_real]
        margin = slack(model, np.abs(real).max(axis=0, initial=1)) if len(real) else least_slack
        found = found + margin * np.array([[-1], [1]])
        bounds[:, some] = np.where(np.isnan(real).any(axis=0), [[-np.inf], [np.inf]], found)
    return bounds


def _fields(units: Units, group: Factors, n_free: Array, n_rows: int) -> _Fields:
    from scipy.sparse import coo_array

    # The unit that is most often free owns a product.
    index, by_slot = group.index, n_free[units.slot_unit]
    owner, others = index[:, -1], index[:, :-1].copy()
    for column in others.T:
        is_freer = by_slot[column] > by_slot[owner]
        owner, column[:] = np.where(is_freer, column, owner), np.where(is_freer, owner, column)
    owners, row = _numbered(owner)
    place = np.arange(len(group))
    if group.order == 2:
        others, place = _numbered(others[:, 0])
        others = others[:, None]
    matrix = coo_array((group.weights, (row, place)), shape=(len(owners), len(others)))
    sizes = coo_array((np.abs(group.weights), matrix.coords), shape=matrix.shape)
    if len(owners) * len(others) <= min(n_rows, _OVER_SPARSE) * len(group):
        matrix, sizes = matrix.toarray(), sizes.toarray()
    return _Fields(owners, others, matrix, sizes)


def _numbered(slots: Array) -> tuple[Array, Array]:
    """The distinct slots, and the place of each among them, without a sort."""
    occurs = np.bincount(slots) > 0
    return np.flatnonzero(occurs), (np.cumsum(occurs) - 1)[slots]


def _is_possible(values: Array, n_states: int) -> Array:
    """(units, rows) values -> (units, states, rows)"""
    values = values[:, None]
    return np.isnan(values) | (np.maximum(values, 0) == np.arange(n_states)[:, None])


def _table_scores(model: Model, values: Array, n_free: Array) -> Array:
    """(2, states of all units, rows): the least and the most that each state's tables give."""
    n_states = model.units.n_states
    first, scores = np.cumsum(n_states) - n_states, np.zeros((2, n_states.sum(), values.shape[1]))
    for group in model.table_groups:
        owning = n_free[group.index].argmax(axis=1)
        for axis in np.unique(owning).tolist():
            index, tables = group.index[owning == axis], group.weights[owning == axis]
            rest = tuple(1 + other for other in range(group.order) if other != axis)
            mask = np.ones((*tables.shape, values.shape[1]), bool)
            for other in rest:
                possible = _is_possible(values[index[:, other - 1]], tables.shape[other])
                mask &= np.expand_dims(
                    possible, [a + 1 for a in range(group.order) if a + 1 != other]
                )
            states = first[index[:, axis], None] + np.arange(tables.shape[1 + axis])
            np.add.at(scores[0], states, np.where(mask, tables[..., None], np.inf).min(axis=rest))
            np.add.at(scores[1], states, np.where(mask, tables[..., None], -np.inf).max(axis=rest))
    return scores


def _unit_sums(
    units: Units, values: Array, fields: list[_Fields], scores: Array, is_max: bool
) -> Iterator[Array]:
    """The (2, rows) bounds from each batch of units."""
    is_free, given = np.isnan(values)[units.slot_unit], units.slot_values(np.nan_to_num(values).T).T
    low, high = (
        np.where(is_free, units.low[units.slot_unit, None], given),
        np.where(is_free, 1, given),
    )
    # Each slot's field lies within centre +- radius.
    centre, radius = np.zeros((2, *low.shape))
    for owners, others, weights, sizes in fields:
        least = most = np.ones((len(others), values.shape[1]))
        for slots in others.T[:1]:
            least, most = low[slots], high[slots]
        for slots in others.T[1:]:
            corners = [end * own for end in (least, most) for own in (low[slots], high[slots])]
            least, most = np.minimum.reduce(corners), np.maximum.reduce(corners)
        centre[owners] += weights @ ((most + least) / 2)
        radius[owners] += sizes @ ((most - least) / 2)
    signs, first = (
        np.array([-1, 1])[:, None, None, None],
        np.cumsum(units.n_states) - units.n_states,
    )
    yield np.zeros((2, values.shape[1]))
    for kind, members, slots in units.batches(np.arange(len(units))):
        if kind.is_real:
            levels = given[slots]
        elif kind.is_one_hot:
            levels = np.ones((1, slots.shape[1], 1))
        else:
            levels = np.array([kind.low, 1.0])[None, :, None]
        found = levels * centre[slots] + signs * (np.abs(levels) * radius[slots])
        if kind.is_real:
            precision = np.isin(members, units.gaussians) / units.sigma[members] ** 2
            found -= precision[:, None, None] * levels**2 / 2
        else:
            found += scores[:, first[members, None] + np.arange(levels.shape[1])]
            found = np.where(_is_possible(values[members], levels.shape[1]), found, -np.inf)
        yield (found.max(axis=2) if is_max else log_sum(np.moveaxis(found, 2, 0))).sum(axis=1)
