"""The fields on one colour, as sparse matrix products."""

import numpy as np
from scipy.sparse import csr_array

from pgmbm.backends import dense
from pgmbm.ir.arguments import Array
from pgmbm.ir.energy import products_at
from pgmbm.ir.rows import row_chunks
from pgmbm.lower.plan import Incidences, Plan


class Fields:
    """Computes the rows that belong to `units`, which must not share a factor."""

    def __init__(self, plan: Plan, units: Array) -> None:
        layout = plan.layout
        is_mine = layout.rows_of(units)
        self.rows = np.flatnonzero(is_mine)
        #: Where each of the layout's rows stands among this colour's.
        self.place = np.cumsum(is_mine) - 1
        self._dense, self._feeds = dense.Products(layout.blocks), dense.feeds(layout, units)
        pairs, *higher = plan.incidences(units)
        self._pairs = self._matrix(pairs, pairs.others[:, 0], layout.n_rows), pairs.parameter
        self._higher = [
            (self._matrix(part, np.arange(len(part.target)), len(part.target)), part)
            for part in higher
            if len(part.target)
        ]

    def _matrix(self, incidences: Incidences, columns: Array, width: int) -> csr_array:
        starts = np.append(np.searchsorted(incidences.target, self.rows), len(columns))
        data = np.zeros(len(columns), np.float32)
        return csr_array((data, columns, starts), shape=(len(self.rows), width))

    def __call__(self, weights: Array, values: Array) -> Array:
        """(layout's rows, chains) values -> (this colour's rows, chains) fields."""
        matrix, parameter = self._pairs
        matrix.data = weights[parameter]
        fields = matrix @ values
        for matrix, part in self._higher:
            matrix.data = weights[part.parameter]
            for chains in row_chunks(values.shape[1], len(part.target)):
                fields[:, chains] += matrix @ products_at(values[:, chains], part.others)
        if self._feeds:
            from_blocks = np.zeros(values.shape, weights.dtype)
            self._dense.fill_fields(self._feeds, weights, values, from_blocks)
            fields += from_blocks[self.rows]
        return fields
