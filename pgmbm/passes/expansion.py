"""Exact conversions between log-tables and products. Weights may be numbers or expressions."""

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.factors import Factors, equal_rows
from pgmbm.ir.slots import slot_profiles
from pgmbm.ir.units import Units


def table_products(units: Units, group: Factors) -> list[Factors]:
    """Products, one group for each order from 0 up, whose sum is these finite tables.

    Each entry of a table becomes one product, zero or not, with the table's frozen flag. The
    products of a categorical unit leave out its state 0.
    """
    coefficients = _coefficients(group.weights, units.is_spin[group.index])
    shape = group.weights.shape[1:]
    n_entries = int(np.prod(shape))
    coefficients = coefficients.reshape(len(group), n_entries)
    entries = np.indices(shape, np.min_scalar_type(max(shape, default=1)))
    entries = entries.reshape(group.order, n_entries).T
    orders = np.count_nonzero(entries, axis=1)
    first_slots, is_categorical = units.first_slot[group.index], units.is_one_hot[group.index]
    products = []
    for order in np.unique(orders).tolist():
        chosen = np.flatnonzero(orders == order)
        axes = np.nonzero(entries[chosen])[1].reshape(len(chosen), order)
        states = entries[chosen[:, None], axes]
        slots = first_slots[:, axes] + is_categorical[:, axes] * states
        index = slots.reshape(len(group) * len(chosen), order)
        frozen = np.repeat(group.frozen, len(chosen))
        products.append(Factors(index, coefficients[:, chosen].ravel(), frozen))
    return products


def _coefficients(tables: Array, is_spin: Array) -> Array:
    """Along each axis, replace (t_0, t_1, ...) by a constant and the weights of the unit's slots.

    Bits and categories give (t_0, t_1 - t_0, ...), the Möbius transform. Spins give
    ((t_0 + t_1) / 2, (t_1 - t_0) / 2), the Walsh-Hadamard transform.
    """
    coefficients = tables.copy()
    for axis, spins in enumerate(is_spin.T, start=1):
        view = np.moveaxis(coefficients, axis, 1)
        view[:, 1:] -= view[:, :1]
        if spins.any():
            rows = slice(None) if spins.all() else spins
            view[rows, 1] /= 2
            view[rows, 0] += view[rows, 1]
    return coefficients


def products_table(units: Units, group: Factors) -> list[Factors]:
    """Log-tables, one group for each shape, that equal these products of discrete units.

    Each product becomes a table over its own units. Tables of equal scope are not added up.
    """
    owners = units.slot_unit[group.index]
    tables = []
    for shape, rows in equal_rows(units.n_states[owners]):
        alike = group.take(rows)
        signs = np.ones(len(alike), np.int8)
        for axis, n_states in enumerate(shape):
            values = slot_profiles(units, alike.index[:, axis], n_states).astype(np.int8)
            signs = signs[..., None] * values.reshape(len(alike), *[1] * axis, n_states)
        weights = alike.weights.reshape(len(alike), *[1] * group.order) * signs
        tables.append(Factors(owners[rows], weights, alike.frozen))
    return tables
