"""Sums over two-state leaves without an exponential or a logarithm in the inner loop.

A leaf's odds factor as exp(high) * exp(low), and its sums 1 + odds are multiplied together for
as long as a bound shows that the product cannot overflow.
"""

import math
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from pgmbm.backends.numba.jit import kernel
from pgmbm.backends.numba.lanes import (
    Lanes,
    absolute,
    aligned_zeros,
    cast,
    filled,
    larger,
    load,
    packed,
    rint,
    store,
    where,
)
from pgmbm.backends.numba.threads import threaded
from pgmbm.backends.scipy.exact.enumeration import Leaves
from pgmbm.backends.scipy.exact.solver import log_sum
from pgmbm.ir.arguments import Array

_LN2 = math.log(2)
_EXP_SERIES = tuple(1 / math.factorial(power) for power in range(13, -1, -1))
_ARTANH_SERIES = tuple(2 / odd for odd in range(21, 0, -2))
_ONE_BITS, _ROOT_HALF_BITS = np.array([1, 0.5**0.5]).view(np.int64).tolist()
_MANTISSA_BITS = 52


@intrinsic
def _reinterpret(_: Any, value: Any) -> Any:
    """The bits of float64 lanes as int64, or the reverse."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(values[0], context.get_value_type(signature.return_type))

    other = types.int64 if value.dtype == types.float64 else types.float64
    return Lanes(other, value.width)(value), emit


@kernel(inline=True)
def _series(x: Any, coefficients: tuple[float, ...]) -> Any:
    value = filled(x, coefficients[0])
    for coefficient in coefficients[1:]:
        value = value * x + coefficient
    return value


@kernel(inline=True)
def exp_of_negative(x: Any) -> Any:
    """Never less than exp(-600), which no sum that holds a 1 can feel."""
    x = larger(-600.0, x)
    power = rint(x * (1 / _LN2))
    scale = _reinterpret((cast(cast(power, np.int32), np.int64) << _MANTISSA_BITS) + _ONE_BITS)
    return _series(x - power * _LN2, _EXP_SERIES) * scale


@kernel(inline=True)
def log_of_large(x: Any) -> Any:
    """For x = m 2^e >= 1 with m near 1, as e ln 2 + 2 artanh((m - 1) / (m + 1))."""
    power = _reinterpret(x) - _ROOT_HALF_BITS >> _MANTISSA_BITS
    mantissa = _reinterpret(_reinterpret(x) - (power << _MANTISSA_BITS))
    ratio = (mantissa - 1) / (mantissa + 1)
    whole = cast(cast(power, np.int32), np.float64)
    return whole * _LN2 + ratio * _series(ratio * ratio, _ARTANH_SERIES)


_MAX_LOG = 700.0
_MIN_THREADED_SUMS = 2**20
_MAX_FIELD = _MAX_LOG / 4 - 1
#: The low states in a vector, and the high states that share it while it is in cache.
_RUN, _STRIP = 32, 8
#: Past this many rows, the core's score is quicker as a matrix product than inside the kernel.
_MAX_FUSED_RANK = 128
#: The score of the lanes that pad the last vector. -inf would turn differences into NaN.
_NOTHING = -1e300


class FusedLeaves(Leaves):
    """Leaves whose odds could overflow get odds 0 in the kernels, and go the plain way."""

    def __init__(self, low: Array, threads: int | None) -> None:
        super().__init__(low, threads)
        self.shift = low.max(axis=1, keepdims=True)
        self.low_odds = np.exp(low - self.shift)
        self._low_runs = _in_runs(self.low_odds)

    def add_log_sums(self, high: Array, grid: Array) -> None:
        odds, wild = self._odds(high)
        sums = np.empty((len(grid), len(self._low_runs)), self._low_runs.dtype)
        _log_sums(self._threads_for(high), -(-len(grid) // _STRIP), self._leaves(odds), sums)
        grid += sums.view(np.float64)[:, : grid.shape[1]]
        if wild.any():
            Leaves(self.low[wild], None).add_log_sums(high[wild], grid)

    def log_total(self, high: Array, left: Array, right: Array) -> float:
        odds, wild = self._odds(high)
        if wild.any() or len(left) > _MAX_FUSED_RANK:
            return super().log_total(high, left, right)
        padding = np.repeat([0.0, _NOTHING], [right.shape[1], -right.shape[1] % _RUN])
        core = np.ascontiguousarray(left.T), _in_runs(right), padding.view(self._low_runs.dtype)
        sums = np.empty(-(-high.shape[1] // _STRIP), self._low_runs.dtype)
        _log_totals(self._threads_for(high), len(sums), self._leaves(odds), *core, sums)
        return float(log_sum(sums.view(np.float64)))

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

    def _leaves(self, odds: Array) -> tuple[Array, Array, Array]:
        """The two factors of the odds, and where each product must end so as not to overflow."""
        spans = np.cumsum(np.log1p(odds.max(axis=1))) // (_MAX_LOG - _MAX_FIELD - 1)
        ends = np.append(1 + np.flatnonzero(np.diff(spans)), len(odds)).astype(np.uint64)
        return np.ascontiguousarray(odds.T), self._low_runs, ends

    def _threads_for(self, high: Array) -> int | None:
        return self.threads if high.size * self.low.shape[1] >= _MIN_THREADED_SUMS else 1

    def _odds(self, high: Array) -> tuple[Array, Array]:
        fields = high + self.shift
        wild = fields.max(axis=1) > _MAX_FIELD
        fields[wild] = -np.inf
        return np.exp(fields), wild


def _in_runs(rows: Array) -> Array:
    """(rows, low states) -> (runs, rows) vectors, padded with zeros."""
    count = -(-rows.shape[1] // _RUN)
    padded = np.zeros((len(rows), count * _RUN))
    padded[:, : rows.shape[1]] = rows
    runs = aligned_zeros((count, len(rows)), packed(np.float64, _RUN))
    runs["lanes"] = padded.reshape(len(rows), count, _RUN).swapaxes(0, 1)
    return runs


@kernel(inline=True)
def _log_sum(leaves: Any, row: int, run: int) -> Any:
    """Over the leaves, in one high state and a run of low ones."""
    odds, others, ends = leaves[0][row], leaves[1][run], leaves[2]
    total, first = filled(others, 0), np.uint64(0)
    for end in ends:
        product = filled(others, 1)
        for j in range(first, end):
            product *= load(others, j) * odds[j] + 1
        total, first = total + log_of_large(product), end
    return total


@threaded
def _log_sums(strip: int, leaves: Any, sums: Array) -> None:
    for run in range(sums.shape[1]):
        for row in range(strip * _STRIP, min(len(sums), (strip + 1) * _STRIP)):
            store(sums[row], run, _log_sum(leaves, row, run))


@threaded
def _log_totals(
    strip: int, leaves: Any, left: Array, right: Array, padding: Array, sums: Array
) -> None:
    """Each lane keeps its highest score so far, and its sum relative to that."""
    peak, total = filled(sums, _NOTHING), filled(sums, 0)
    for run in range(len(right)):
        for row in range(strip * _STRIP, min(len(left), (strip + 1) * _STRIP)):
            score = load(padding, run) + _log_sum(leaves, row, run)
            weights, features = left[row], right[run]
            for k in range(np.uint64(len(weights))):
                score += load(features, k) * weights[k]
            lesser = exp_of_negative(0 - absolute(score - peak))
            total = where(score > peak, total * lesser + 1, total + lesser)
            peak = larger(peak, score)
    store(sums, strip, peak + log_of_large(total))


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
