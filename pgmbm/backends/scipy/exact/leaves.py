"""Sums over two-state leaves on a grid, where leaf j's field is high[j, h] + low[j, l]."""

from collections.abc import Iterator

import numpy as np

from pgmbm.backends.scipy.exact.independent import two_state_variance
from pgmbm.ir.arguments import Array
from pgmbm.ir.energy import row_chunks
from pgmbm.ir.unit_types import UNIT_TYPES, Kind

_BIT, _NO_PRECISION = UNIT_TYPES[Kind.BINARY], np.empty(0)


class Leaves:
    """Bound to the (leaves, low states) part of the fields; methods take a block of the other."""

    def __init__(self, low: Array, threads: int | None) -> None:
        self.low, self.threads = low, threads

    def add_log_sums(self, high: Array, grid: Array) -> None:
        """grid += sum_j log(1 + exp(field))"""
        for _, field in self._fields(high):
            grid += _BIT.log_normaliser(field[:, None], _NO_PRECISION).sum(axis=0)

    def add_maxima(self, high: Array, grid: Array) -> None:
        """grid += sum_j max(0, field)"""
        for _, field in self._fields(high):
            grid += np.maximum(field, 0).sum(axis=0)

    def add_spreads(self, high: Array, mean: Array, variance: Array) -> None:
        """Add the mean and the variance of the leaves' score in each state."""
        for _, field in self._fields(high):
            mean += (field * _BIT.mean(field, _NO_PRECISION)).sum(axis=0)
            variance += two_state_variance(field).sum(axis=0)

    def margins(self, high: Array, shares: Array) -> tuple[Array, Array]:
        """shares * P(leaf j is on), summed to the shape of `high` and to that of `low`."""
        by_high, by_low = np.empty(high.shape), np.empty(self.low.shape)
        for part, field in self._fields(high):
            joint = shares * _BIT.mean(field, _NO_PRECISION)
            by_high[part], by_low[part] = joint.sum(axis=2), joint.sum(axis=1)
        return by_high, by_low

    def _fields(self, high: Array) -> Iterator[tuple[slice, Array]]:
        for part in row_chunks(len(high), 16 * high.shape[1] * self.low.shape[1]):
            yield part, high[part, :, None] + self.low[part, None, :]
