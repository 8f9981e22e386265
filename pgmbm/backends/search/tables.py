"""A discrete model's energy as one table for each scope, all in one array."""

from typing import Any, NamedTuple

import numpy as np

from pgmbm.ir.adjacency import unit_scopes
from pgmbm.ir.arguments import Array
from pgmbm.ir.factors import distinct_rows, products_table
from pgmbm.ir.model import Model, assemble
from pgmbm.lower.elimination.buckets import tabulate

MAX_ENTRIES = 2**25


class Flat(NamedTuple):
    """Table t is over scopes[starts[t]:starts[t + 1]], and its entries begin at places[t]."""

    n_states: Array
    starts: Array
    scopes: Array
    strides: Array
    places: Array
    energies: Array

    def extremes(self) -> tuple[Array, Array]:
        """Each table's least and greatest finite energy."""
        finite = np.where(self.energies < np.inf, self.energies, np.nan)
        return np.fmin.reduceat(finite, self.places), np.fmax.reduceat(finite, self.places)

    def finite(self) -> "Flat":
        """With each forbidden entry costing more than all allowed ones can gain."""
        least, most = self.extremes()
        costs = most + (2 * (most - least).sum() or 1.0)
        costs = costs.repeat(np.diff(self.places, append=len(self.energies)))
        return self._replace(energies=np.where(self.energies < np.inf, self.energies, costs))


def count_entries(model: Model) -> float:
    """No fewer than `flatten` would make."""
    bits = np.log2(model.units.n_states)
    scopes = (distinct_rows(each)[0] for each in unit_scopes(model))
    return sum(np.exp2(bits[each].sum(axis=1).clip(max=100)).sum() for each in scopes)


def flatten(model: Model) -> Flat:
    """The factors, without the offset and the constraints."""
    units, products, tables = model.units, [], list(model.table_groups)
    for group in model.products.values():
        has_spins: Any = units.is_spin[units.slot_unit[group.index]].any(axis=1)
        products.append(group.take(~has_spins))
        tables += products_table(units, group.take(has_spins)) if has_spins.any() else []
    # Each product that is left is a single entry of a table.
    model = assemble(units, products, tables)
    laid = tabulate(model)
    places, strides = np.cumsum(laid.sizes) - laid.sizes, laid.strides
    energies = np.zeros(laid.sizes.sum())
    for group, home in zip(model.factor_groups, laid.homes, strict=True):
        if group.weights.ndim == 1:
            own = strides[laid.starts[home, None] + np.arange(group.order)]
            entries = (units.slot_state[group.index] * own).sum(axis=1, keepdims=True)
        else:
            entries = np.arange(group.weights[0].size)
        energies[places[home, None] + entries] -= group.weights.reshape(len(group), -1)
    return Flat(np.array(units.n_states), laid.starts, laid.scopes, strides, places, energies)
