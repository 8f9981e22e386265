"""Trading factors for linear constraints, and constraints for categorical units.

These keep the energy of every allowed state. Their constraints are numbered, not named.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.constraints import Linear
from pgmbm.ir.factors import Factors
from pgmbm.ir.model import Model, assemble
from pgmbm.ir.units import Group, Unit, Units


def _not_all(
    units: Units, slots: Array, is_on: Array, penalty: Array | float, first: int
) -> Linear:
    """For each row: not all of these slots are 1 where `is_on`, and at their lowest elsewhere."""
    low = units.low[units.slot_unit[slots]]
    coefficients = np.where(is_on, 1.0, -1.0) / (1 - low)
    highest = (coefficients * np.where(is_on, 1, low)).sum(axis=1)
    entries = np.arange(len(slots)).repeat(slots.shape[1]), slots.ravel(), coefficients.ravel()
    names = [("forbidden", number) for number in range(first, first + len(slots))]
    return Linear.of(names, entries, upper=highest - 1, penalty=penalty)


def without_hard_zeros(model: Model, chosen: list[Array] | None = None) -> Model:
    """Each -inf becomes a constraint, and its entry the lowest of the rest of its table.

    `chosen` has a mask of tables for each group. By default all are.
    """
    units, linear, groups = model.units, model.linear, []
    for number, group in enumerate(model.table_groups):
        is_out = group.weights == -np.inf
        if chosen is not None:
            is_out[~chosen[number]] = False
        if is_out.any():
            table, *axes = np.nonzero(is_out)
            scopes, states = group.index[table], np.column_stack(axes)
            is_one_hot = units.is_one_hot[scopes]
            slots = units.first_slot[scopes] + states * is_one_hot
            linear += _not_all(units, slots, is_one_hot | (states > 0), np.inf, len(linear))
            weights = group.weights.copy()
            weights[is_out] = (
                np.where(is_out, np.inf, weights).reshape(len(group), -1).min(1)[table]
            )
            group = group.with_weights(weights)
        groups.append(group)
    return replace(model, table_groups=tuple(groups), linear=linear)


def without_long_products(model: Model, longest: int) -> Model:
    """Longer products of bits and states become soft constraints, whose penalty has any sign."""
    units, linear, groups = model.units, model.linear, []
    for group in model.products.values():
        is_long: Any = (group.order > longest) & ~units.is_spin[units.slot_unit[group.index]].any(
            axis=1
        )
        long = group.take(is_long)
        linear += _not_all(units, long.index, long.index >= 0, -long.weights, len(linear))
        groups.append(group.take(~is_long))
    return assemble(units, groups, model.table_groups, model.offset, linear=linear)


class Merged(NamedTuple):
    """A model in which some sets of one-hot bits are categorical units."""

    model: Model
    original: Units
    #: For each slot of the original, its slot in `model`.
    slots: Array

    def lift(self, states: Array) -> Array:
        return self.original.values_from_slots(self.model.units.slot_values(states)[:, self.slots])

    def restrict(self, states: Array) -> Array:
        """Bits that are not one-hot give some state or other."""
        units, values = self.model.units, self.original.slot_values(states)
        return np.minimum(
            units.values_from_slots(values[:, np.argsort(self.slots)]), units.n_states - 1
        )


def merge_one_hots(model: Model) -> Merged:
    """Of one-hot sets that overlap, those with the fewest neighbours are merged.

    For a tour, these are the cities of one stop, which meet only the two stops beside it.
    """
    from scipy.sparse import coo_array

    units, linear = model.units, model.linear
    is_plain = np.array(units.is_bit)
    for group in model.table_groups:
        is_plain[group.index] = False
    fits = is_plain[units.slot_unit[linear.slot]] & (linear.coefficient == linear.upper[linear.row])
    sizes = np.diff(linear.starts)
    is_one_hot = linear.is_hard & (linear.lower == linear.upper) & (sizes > 1)
    candidates = np.flatnonzero(is_one_hot & (linear.total(fits) == sizes))

    members, reach = abs(linear.matrix(units.n_slots)[candidates]), np.zeros(len(candidates))
    for group in model.products.values():
        places = np.arange(len(group)).repeat(group.order), group.index.ravel()
        holds = coo_array((np.ones(group.index.size), places), (len(group), units.n_slots)).tocsr()
        reach += np.diff((members @ holds.T @ holds).tocsr().indptr)
    is_taken, is_merged = np.zeros(units.n_slots, bool), np.zeros(len(linear), bool)
    for row in candidates[np.argsort(reach / sizes[candidates], kind="stable")].tolist():
        if not is_taken[own := linear.slot[linear.starts[row] : linear.starts[row + 1]]].any():
            is_taken[own] = is_merged[row] = True

    slots = np.argsort(np.append(np.flatnonzero(~is_taken), linear.slot[is_merged[linear.row]]))
    added = Units.uniform(Group("one-hot"), Unit("categorical", states=1), int(is_merged.sum()))
    kept = units.take(~is_taken[units.first_slot])
    rest, place = linear.take(~is_merged), np.cumsum(~is_taken[units.first_slot]) - 1
    merged = assemble(
        Units.concatenate([kept, added.with_columns(n_states=sizes[is_merged])]),
        [Factors(slots[g.index], g.weights, g.frozen) for g in model.products.values()],
        [group.with_index(place[group.index]) for group in model.table_groups],
        model.offset,
    )
    # Merging may show that a constraint cannot hold, which the reads will tell, so it is unchecked.
    rest = rest.with_entries(rest.row, slots[rest.slot], rest.coefficient)
    return Merged(replace(merged, linear=rest), units, slots)
