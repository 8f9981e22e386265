"""Where a value between two states has no meaning."""

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.model import Model
from pgmbm.ir.rows import Rows, chunks


def refuse_fractions_in_tables(model: Model, clamped: Array, rows: Rows) -> None:
    """A product can take a unit's mean in place of its state, but a table must be looked up."""
    if not model.table_groups or rows.dtype.kind != "f":
        return
    tabled = np.concatenate([group.index.ravel() for group in model.table_groups])
    columns = np.flatnonzero(np.isin(clamped, tabled))
    for chunk in chunks(rows):
        values = chunk[:, columns]
        if len(faults := np.argwhere(values > np.floor(values))):
            row, column = faults[0]
            raise InvalidValueError(
                f"column {model.units.label(clamped[columns[column]])!r}: found "
                f"{values[row, column]:g}, but a unit of a table needs a state; binarize the data"
            )
