"""All the factors of a unit as one log-table over its star: the unit, then its neighbours."""

from collections.abc import Iterator

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.factors import Factors, equal_rows
from pgmbm.ir.units import Units
from pgmbm.passes.expansion import products_table


def star_tables(
    units: Units, stars: Array, products: list[Factors], tables: list[Factors], dtype: type
) -> Array:
    """(stars, states of the centre, states of each neighbour...), from the centres' factors.

    Each factor holds at most one centre, and each scope comes once. Other factors are ignored.
    """
    row_of = np.full(len(units), -1)
    row_of[stars[:, 0]] = np.arange(len(stars))
    shape = tuple(units.n_states[stars[0]].tolist())
    strides = np.cumprod((1, *shape[:0:-1]))[::-1]
    found: Array = np.zeros((len(stars), *shape), dtype)
    tables = list(tables)
    for group in products:
        own, rows, axes = _locate(group, units.slot_unit[group.index], stars, row_of)
        owners = units.slot_unit[own.index]
        is_categorical = units.is_one_hot[owners]
        entries = np.where(is_categorical, own.index - units.first_slot[owners], 1)
        # Entry 0 of an axis stands for "not this unit", so state 0 must go in as a table.
        fits = entries.T.min(axis=0) > 0
        places = (entries * strides[axes]).sum(axis=1)
        found.reshape(len(stars), -1)[rows[fits], places[fits]] = own.weights[fits]
        if not fits.all():
            tables += products_table(units, own.take(~fits))
    if products:
        _evaluate(found, units.is_spin[stars])
    for group in tables:
        for rows, spread in _aligned(*_locate(group, group.index, stars, row_of), shape):
            if (np.diff(rows) > 0).all():
                found[slice(None) if len(rows) == len(stars) else rows] += spread
            else:
                np.add.at(found, rows, spread)
    return found


def _locate(
    group: Factors, scopes: Array, stars: Array, row_of: Array
) -> tuple[Factors, Array, Array]:
    """The factors that hold one of these centres, the star of each, and the axes of its units."""
    rows = row_of[scopes.T].max(axis=0)
    if len(own := np.flatnonzero(rows >= 0)) < len(rows):
        group, scopes, rows = group.take(own), scopes[own], rows[own]
    neighbours = (np.arange(len(stars))[:, None] * len(row_of) + stars[:, 1:]).ravel()
    places = np.searchsorted(neighbours, rows[:, None] * len(row_of) + scopes)
    axes = 1 + places - rows[:, None] * (stars.shape[1] - 1)
    return group, rows, np.where(row_of[scopes] >= 0, 0, axes)


def _evaluate(coefficients: Array, is_spin: Array) -> None:
    """Turn weights of products into their sum in every state, in place, one axis at a time.

    This is the inverse Walsh-Hadamard transform for spins, and the zeta transform for the rest.
    """
    for axis, spins in enumerate(is_spin.T, start=1):
        view = np.moveaxis(coefficients, axis, 1)
        rows = slice(None) if spins.all() else spins
        down = view[rows, 0] - view[rows, -1]
        view[:, 1:] += view[:, :1]
        view[rows, 0] = down


def _aligned(
    group: Factors, rows: Array, axes: Array, shape: tuple[int, ...]
) -> Iterator[tuple[Array, Array]]:
    """Stars, and their tables arranged to broadcast against `shape`, for each pattern of axes."""
    for pattern, is_alike in equal_rows(axes):
        alike = np.flatnonzero(is_alike)
        alike = alike[np.argsort(rows[alike])]
        spread = np.ones(len(shape), np.int64)
        spread[pattern] = group.weights.shape[1:]
        tables = group.weights[alike].transpose(0, *(np.argsort(pattern) + 1))
        yield rows[alike], tables.reshape(len(alike), *spread)
