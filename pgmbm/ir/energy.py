"""The energy of given states, in float64."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.rows import row_chunks

if TYPE_CHECKING:
    from pgmbm.ir.model import Model


def products_at(slot_values: Array, index: Array) -> Array:
    """(slots, rows) values and an (n, order) index -> each product's value, (n, rows)."""
    if index.shape[1] == 0:
        return np.ones((len(index), slot_values.shape[1]), slot_values.dtype)
    product = slot_values[index[:, 0]]
    for column in index.T[1:]:
        product *= slot_values[column]
    return product


def energies(model: Model, states: Array) -> Array:
    """E of each of the (rows, units) states, which are taken to be valid."""
    units = model.units
    found = np.empty(len(states))
    widest = max([units.n_slots, *(group.index.size for group in model.factor_groups)])
    for rows in row_chunks(len(states), widest):
        chunk = np.asarray(states[rows], np.float64)
        slot_values = np.ascontiguousarray(units.slot_values(chunk).T)
        score = model.offset - ((chunk / units.sigma)[:, units.gaussians] ** 2).sum(axis=1) / 2
        for group in model.products.values():
            score += group.weights @ products_at(slot_values, group.index)
        numbers = units.state_numbers(chunk).T
        for group in model.table_groups:
            entries = (np.arange(len(group))[:, None], *numbers[group.index.T])
            score += group.weights[entries].sum(axis=0)
        found[rows] = 0.0 - score
    return found
