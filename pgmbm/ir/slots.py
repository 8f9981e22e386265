"""Between factors over units and products over slots."""

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.units import Units


def slot_choices(units: Units, scopes: Array) -> tuple[Array, Array]:
    """Each choice of one slot from every unit of a row of `scopes`, and the row it came from."""
    index, source = scopes, np.arange(len(scopes))
    for column in range(scopes.shape[1]):
        members = index[:, column]
        widths = units.width[members]
        index, source = np.repeat(index, widths, axis=0), np.repeat(source, widths)
        index[:, column] = units.slots(members)
    return index, source


def slot_profiles(units: Units, slots: Array, n_states: int) -> Array:
    """(slots, n_states) integers: each slot's value in each state of its discrete unit."""
    owner = units.slot_unit[slots]
    is_on_at = np.where(units.is_one_hot[owner], slots - units.first_slot[owner], 1)
    return np.where(np.arange(n_states) == is_on_at[:, None], 1, units.low[owner, None])
