"""Sums over two-state leaves without an exponential or a logarithm in the inner loop.

A leaf's odds factor as exp(high) * exp(low), and its sums 1 + odds are multiplied together for
as long as a bound shows that the product cannot overflow.
"""

import numpy as np

from pgmbm.backends.numba.jit import kernel
from pgmbm.backends.numba.threads import threaded
from pgmbm.backends.scipy.exact.leaves import Leaves
from pgmbm.ir.arguments import Array

_MAX_LOG = 700.0
_MIN_THREADED_SUMS = 2**20
# Leaves are taken four at a time, on tiles of the grid that stay in the first-level cache.
_MAX_FIELD, _TILE_ROWS, _TILE_COLUMNS = _MAX_LOG / 4 - 1, 8, 256


class FusedLeaves(Leaves):
    """Leaves whose odds could overflow get odds 0 in the kernels, and go the plain way."""

    def __init__(self, low: Array, threads: int | None) -> None:
        super().__init__(low, threads)
        self.shift = low.max(axis=1, keepdims=True)
        self.low_odds = np.exp(low - self.shift)

    def add_log_sums(self, high: Array, grid: Array) -> None:
        odds, wild = self._odds(high)
        bounds = np.log1p(odds.max(axis=1))
        strips = -(-len(grid) // _TILE_ROWS)
        _log_sums(self._threads_for(high), strips, odds, self.low_odds, bounds, grid)
        Leaves(self.low[wild], None).add_log_sums(high[wild], grid)

    def add_maxima(self, high: Array, grid: Array) -> None:
        _maxima(np.ascontiguousarray(high), self.low, grid)

    def add_spreads(self, high: Array, mean: Array, variance: Array) -> None:
        odds, wild = self._odds(high)
        _spreads(np.ascontiguousarray(high), self.low, odds, self.low_odds, mean, variance)
        Leaves(self.low[wild], None).add_spreads(high[wild], mean, variance)

    def margins(self, high: Array, shares: Array) -> tuple[Array, Array]:
        odds, wild = self._odds(high)
        by_high, by_low = np.empty(high.shape), np.zeros(self.low.shape)
        _margins(self._threads_for(high), len(odds), odds, self.low_odds, shares, by_high, by_low)
        by_high[wild], by_low[wild] = Leaves(self.low[wild], None).margins(high[wild], shares)
        return by_high, by_low

    def _threads_for(self, high: Array) -> int | None:
        return self.threads if high.size * self.low.shape[1] >= _MIN_THREADED_SUMS else 1

    def _odds(self, high: Array) -> tuple[Array, Array]:
        fields = high + self.shift
        wild = fields.max(axis=1) > _MAX_FIELD
        fields[wild] = -np.inf
        return np.exp(fields), wild


@threaded
def _log_sums(strip: int, high: Array, low: Array, bounds: Array, grid: Array) -> None:
    top = strip * _TILE_ROWS
    _strip_log_sums(high, low, bounds, grid, top, min(_TILE_ROWS, len(grid) - top))


@kernel()
def _strip_log_sums(
    high: Array, low: Array, bounds: Array, grid: Array, top: int, rows: int
) -> None:
    n, tile = len(high), np.ones((_TILE_ROWS, _TILE_COLUMNS))
    for left in range(0, grid.shape[1], _TILE_COLUMNS):
        right, bound = min(left + _TILE_COLUMNS, grid.shape[1]), 0.0
        for j in range(0, n, 4):
            for row in range(rows):
                _multiply_four(high, low, j, top + row, left, right, tile[row])
            for k in range(j, min(j + 4, n)):
                bound += bounds[k]
            ahead = bound
            for k in range(j + 4, min(j + 8, n)):
                ahead += bounds[k]
            if j + 4 >= n or ahead > _MAX_LOG:
                bound = 0.0
                for row in range(rows):
                    for i in range(right - left):
                        grid[top + row, left + i] += np.log(tile[row, i])
                        tile[row, i] = 1.0


@kernel(inline=True)
def _multiply_four(
    high: Array, low: Array, j: int, row: int, left: int, right: int, product: Array
) -> None:
    """Leaves j to j + 3. One past the end counts as odds 0."""
    last = len(high) - 1
    k, m, n = min(j + 1, last), min(j + 2, last), min(j + 3, last)
    a, b, c, d = low[j, left:right], low[k, left:right], low[m, left:right], low[n, left:right]
    p, q, r, s = (
        high[j, row],
        high[k, row] * (k > j),
        high[m, row] * (m > k),
        high[n, row] * (n > m),
    )
    for i in range(right - left):
        product[i] *= (1 + p * a[i]) * (1 + q * b[i]) * ((1 + r * c[i]) * (1 + s * d[i]))


@threaded
def _margins(j: int, high: Array, low: Array, shares: Array, by_high: Array, by_low: Array) -> None:
    _leaf_margins(high[j], low[j], shares, by_high[j], by_low[j])


@kernel()
def _leaf_margins(high: Array, low: Array, shares: Array, by_high: Array, by_low: Array) -> None:
    for row in range(len(high)):
        total, share, scale = 0.0, shares[row], high[row]
        for i in range(len(low)):
            odds = scale * low[i]
            joint = share[i] * odds / (1 + odds)
            by_low[i] += joint
            total += joint
        by_high[row] = total


@kernel()
def _maxima(high: Array, low: Array, grid: Array) -> None:
    for row in range(len(grid)):
        for j in range(len(high)):
            shift = high[j, row]
            for i in range(low.shape[1]):
                field = shift + low[j, i]
                grid[row, i] += field if field > 0 else 0.0


@kernel()
def _spreads(
    high: Array, low: Array, high_odds: Array, low_odds: Array, mean: Array, variance: Array
) -> None:
    for row in range(len(mean)):
        for j in range(len(high)):
            shift, scale = high[j, row], high_odds[j, row]
            for i in range(low.shape[1]):
                odds = scale * low_odds[j, i]
                if_off = (shift + low[j, i]) / (1 + odds)
                mean[row, i] += odds * if_off
                variance[row, i] += odds * if_off * if_off
