"""Sums over two-state leaves on a grid, where leaf j's field is high[j, h] + low[j, l]."""

from collections.abc import Iterator

import numpy as np

from pgmbm.backends.scipy.exact.independent import two_state_variance
from pgmbm.backends.scipy.exact.solver import log_sum
from pgmbm.ir.arguments import Array
from pgmbm.ir.unit_types import UNIT_TYPES, Kind
from pgmbm.lower.elimination.layers import BLOCK_STATES

_BIT, _NO_PRECISION = UNIT_TYPES[Kind.BINARY], np.empty(0)
#: exp of this is still a float.
_MAX_LOG = 700.0


class Leaves:
    """Bound to the (leaves, low states) part of the fields; methods take a block of the other."""

    def __init__(self, low: Array, threads: int | None) -> None:
        self.low, self.threads = low, threads

    def add_log_sums(self, high: Array, grid: Array) -> None:
        """grid += sum_j log(1 + exp(field))"""
        bound = 1 + high.max(initial=0) + self.low.max(initial=0)
        if bound > _MAX_LOG:
            for _, field in self._fields(high):
                grid += _BIT.log_normaliser(field[:, None], _NO_PRECISION).sum(axis=0)
            return
        # Products are far cheaper than logs, so take as many as cannot overflow before each log.
        product, room = np.ones(grid.shape), _MAX_LOG
        for part in self._parts(high, int(_MAX_LOG / bound)):
            terms = np.exp(high[part, :, None]) * np.exp(self.low[part, None, :])
            terms += 1
            if len(terms) * bound > room:
                grid += np.log(product)
                product[:], room = 1, _MAX_LOG
            product *= terms.prod(axis=0)
            room -= len(terms) * bound
        grid += np.log(product)

    def log_total(self, high: Array, left: Array, right: Array) -> float:
        """log sum exp over the grid of left^T right and the leaves' log sums."""
        step, sums = max(1, BLOCK_STATES // right.shape[1]), []
        for start in range(0, high.shape[1], step):
            grid = left[:, start : start + step].T @ right
            self.add_log_sums(high[:, start : start + step], grid)
            sums.append(log_sum(grid.ravel()))
        return float(log_sum(np.array(sums)))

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
        for part in self._parts(high, len(high)):
            yield part, high[part, :, None] + self.low[part, None, :]

    def _parts(self, high: Array, most: int) -> Iterator[slice]:
        """Runs of at most `most` leaves, whose fields stay in cache."""
        step = max(1, min(most, BLOCK_STATES // (high.shape[1] * self.low.shape[1])))
        return (slice(start, start + step) for start in range(0, len(high), step))
