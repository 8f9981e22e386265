"""Between factors over units and products over slots."""

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.unit_types import Kind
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
    kind = units.kind[owner]
    is_on_at = np.where(kind == Kind.CATEGORICAL, slots - units.first_slot[owner], 1)
    is_off = np.where(kind == Kind.SPIN, -1, 0)
    return np.where(np.arange(n_states) == is_on_at[:, None], 1, is_off[:, None])
