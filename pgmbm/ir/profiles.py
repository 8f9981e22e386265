"""How the value of a slot depends on the state of its unit: what turns products into tables."""

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.unit_types import Kind
from pgmbm.ir.units import Units


def slot_profiles(units: Units, slots: Array, n_states: int) -> Array:
    """(slots, n_states) integers: each slot's value in each state of its discrete unit."""
    owner = units.slot_unit[slots]
    kind = units.kind[owner]
    is_on_at = np.where(kind == Kind.CATEGORICAL, slots - units.first_slot[owner], 1)
    is_off = np.where(kind == Kind.SPIN, -1, 0)
    return np.where(np.arange(n_states) == is_on_at[:, None], 1, is_off[:, None])
