"""From factors over units to products over slots."""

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
