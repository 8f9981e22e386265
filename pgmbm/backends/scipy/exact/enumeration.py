"""A core enumerated as a grid, block by block, with its leaves summed in closed form."""

from collections.abc import Callable, Iterator
from functools import reduce
from typing import NamedTuple

import numpy as np

from pgmbm.backends.scipy.exact.closed_form import two_state_variance
from pgmbm.backends.scipy.exact.solver import Spread, choose, log_sum, merge, mix, normalise
from pgmbm.ir.arguments import Array
from pgmbm.ir.parameters import products_at
from pgmbm.ir.unit_types import Kind
from pgmbm.ir.units import UNIT_TYPES, Units
from pgmbm.lower.elimination.layers import BLOCK_STATES, Half, Layers, Literals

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


# A block holds no more leaf sums than take a moment.
_BLOCK_SUMS = 2**26


class _Grid(NamedTuple):
    """One column of parameters, spread over the states of the two halves."""

    #: The score with two-state leaves off and Gaussians at their means is left^T right.
    left: Array
    right: Array
    #: (leaves, states of the half) terms of the fields.
    high: Array
    low: Array
    leaves: Leaves
    #: The Gaussians' weights on each half's features, their variances as a column, and the log
    #: of their normalisers' product.
    to_high: Array
    to_low: Array
    variance: Array
    log_volume: float


class Enumeration:
    """A `Solver` for `Layers`. It takes one column at a time."""

    def __init__(self, units: Units, layers: Layers, leaves: Callable[[Array], Leaves]) -> None:
        self.units, self.layers, self.bind_leaves = units, layers, leaves
        self.high_features = _features(layers.literals, layers.high)
        self.low_features = _features(layers.literals, layers.low)
        self.two_state = slice(layers.n_two_state)
        self.gaussian = slice(layers.n_two_state, None)
        self.gather = layers.spread.T
        states = _BLOCK_SUMS // max(16, layers.n_two_state)
        #: A span's states are never held at once, so it may be longer than a block.
        self.blocks, self.spans = _runs(layers, min(BLOCK_STATES, states)), _runs(layers, states)

    def log_partition(self, theta: Array) -> Array:
        return np.array([self._log_partition(grid) for grid in self._grids(theta)])

    def moments(self, theta: Array) -> tuple[Array, Array]:
        log_z, expected = zip(*map(self._moments, self._grids(theta)), strict=True)
        return np.array(log_z), np.column_stack(expected)

    def maximise(self, theta: Array) -> tuple[Array, Array]:
        scores, states = zip(*map(self._maximise, self._grids(theta)), strict=True)
        return np.array(scores), np.concatenate(states)

    def draw(self, theta: Array, columns: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        log_z, states = np.empty(theta.shape[1]), np.empty((len(columns), len(self.units)))
        for column, grid in enumerate(self._grids(theta)):
            mine = np.flatnonzero(columns == column)
            log_z[column], states[mine] = self._draw(grid, len(mine), rng)
        return log_z, states

    def spread(self, theta: Array) -> Spread:
        return Spread(*np.array([self._spread(grid) for grid in self._grids(theta)]).T)

    def _grids(self, theta: Array) -> Iterator[_Grid]:
        spread, n_leaves = self.layers.spread, len(self.layers.leaves)
        n_high, n_low = len(self.high_features), len(self.low_features)
        for column in theta.T:
            weights, variance = column[: spread.shape[1]], -0.5 / column[spread.shape[1] :, None]
            ends = n_high * n_low, n_high * (n_low + n_leaves)
            core, to_high, to_low = np.split(spread @ weights, ends)
            core = core.reshape(n_high, n_low)
            to_high, to_low = to_high.reshape(n_leaves, n_high), to_low.reshape(n_leaves, n_low)
            high, low = to_high @ self.high_features, to_low @ self.low_features
            # A Gaussian adds variance (high + low)^2 / 2, whose cross term joins the core's.
            core += to_high[self.gaussian].T @ (variance * to_low[self.gaussian])
            ones = np.ones(high.shape[1]), np.ones(low.shape[1])
            squares = [
                (variance * half[self.gaussian] ** 2).sum(axis=0) / 2 for half in (high, low)
            ]
            if n_high < n_low:
                left, right = self.high_features, core @ self.low_features
            else:
                left, right = core.T @ self.high_features, self.low_features
            left = np.vstack([left, squares[0], ones[0]])
            right = np.vstack([right, ones[1], squares[1]])
            is_used = left.any(axis=1) & right.any(axis=1)
            left, right = left[is_used], right[is_used]
            leaves, log_volume = self.bind_leaves(low[self.two_state]), np.log(2 * np.pi * variance)
            gaussians = to_high[self.gaussian], to_low[self.gaussian], variance
            yield _Grid(left, right, high, low, leaves, *gaussians, log_volume.sum() / 2)

    def _log_weights(self, grid: _Grid, block: slice) -> Array:
        """(high states in the block, low states), without `log_volume`."""
        score = grid.left[:, block].T @ grid.right
        grid.leaves.add_log_sums(grid.high[self.two_state, block], score)
        return score

    def _log_sums(self, grid: _Grid, runs: list[slice]) -> Array:
        high, total = grid.high[self.two_state], grid.leaves.log_total
        return np.array([total(high[:, run], grid.left[:, run], grid.right) for run in runs])

    def _log_partition(self, grid: _Grid) -> float:
        return float(log_sum(self._log_sums(grid, self.spans))) + grid.log_volume

    def _moments(self, grid: _Grid) -> tuple[float, Array]:
        """Each block's margins are weighed against the blocks so far, so one pass is enough."""
        two_state = self.two_state
        on_high, on_low = np.empty(grid.high[two_state].shape), np.zeros(grid.low[two_state].shape)
        by_high = np.empty((self.layers.high.size, len(self.low_features)))
        by_low, log_z, log_sums = np.zeros(self.layers.low.size), -np.inf, []
        for block in self.blocks:
            log_weights = self._log_weights(grid, block)
            block_sum, shares = normalise(log_weights.ravel())
            shares = shares.reshape(log_weights.shape)
            by_high[block] = shares @ self.low_features.T
            on_high[:, block], on = grid.leaves.margins(grid.high[two_state, block], shares)
            total, (old, new) = normalise(np.array([log_z, block_sum]))
            log_z = float(total)
            on_low, by_low = old * on_low + new * on, old * by_low + new * shares.sum(axis=0)
            log_sums.append(np.full(len(shares), block_sum))
        scale = np.exp(np.concatenate(log_sums) - log_z)
        expected = self._statistics(grid, by_high * scale[:, None], by_low, on_high * scale, on_low)
        return log_z + grid.log_volume, expected

    def _statistics(
        self, grid: _Grid, by_high: Array, by_low: Array, on_high: Array, on_low: Array
    ) -> Array:
        """The expected statistics, from margins.

        `by_high` is E[low features; high state], `by_low` is P(low state), and `on_high` and
        `on_low` are P(two-state leaf on; state).
        """
        high_features, low_features = self.high_features, self.low_features
        core = high_features @ by_high
        to_high, to_low = grid.to_high, grid.to_low
        high, low = grid.high[self.gaussian] * by_high[:, 0], grid.low[self.gaussian] * by_low
        with_high = grid.variance * (high @ high_features.T + to_low @ core.T)
        with_low = grid.variance * (low @ low_features.T + to_high @ core)
        with_field = (to_high * with_high).sum(axis=1) + (to_low * with_low).sum(axis=1)
        parts = core, on_high @ high_features.T, with_high, on_low @ low_features.T, with_low
        flat = np.concatenate([part.ravel() for part in parts])
        return np.concatenate([self.gather @ flat, grid.variance[:, 0] * (1 + with_field)])

    def _maximise(self, grid: _Grid) -> tuple[float, Array]:
        best, cell = -np.inf, 0
        for block in self.blocks:
            score = grid.left[:, block].T @ grid.right
            grid.leaves.add_maxima(grid.high[self.two_state, block], score)
            if (top := score.max()) > best:
                best, cell = top, block.start * score.shape[1] + int(score.argmax())
        return best, self._states(grid, np.array([cell]), None)

    def _draw(self, grid: _Grid, count: int, rng: np.random.Generator) -> tuple[float, Array]:
        log_z, shares = normalise(self._log_sums(grid, self.blocks))
        cells = np.zeros(count, np.int64)
        chosen = choose(shares[:, None], cells, rng)
        for number in np.unique(chosen):
            block, mine = self.blocks[number], chosen == number
            shares = normalise(self._log_weights(grid, block).reshape(-1, 1))[1]
            cells[mine] = block.start * self.layers.low.size + choose(shares, cells[mine], rng)
        return float(log_z) + grid.log_volume, self._states(grid, cells, rng)

    def _states(self, grid: _Grid, cells: Array, rng: np.random.Generator | None) -> Array:
        """The core in these cells of the grid, and the leaves drawn, or else at their modes."""
        layers = self.layers
        high, low = np.divmod(cells, layers.low.size)
        numbers = np.zeros((len(cells), len(self.units)), np.int64)
        numbers[:, layers.high.units] = _numbers(layers.high, high).T
        numbers[:, layers.low.units] = _numbers(layers.low, low).T
        field, precision = grid.high[:, high] + grid.low[:, low], 1 / grid.variance
        on, gaussians = (
            site.mode(field[part], precision)
            if rng is None
            else site.draw(field[part], precision, rng)
            for site, part in (
                (UNIT_TYPES[Kind.BINARY], self.two_state),
                (UNIT_TYPES[Kind.GAUSSIAN], self.gaussian),
            )
        )
        numbers[:, layers.leaves[self.two_state]] = on.T
        states = self.units.values_from_numbers(numbers).astype(np.float64)
        states[:, layers.leaves[self.gaussian]] = gaussians.T
        return states

    def _spread(self, grid: _Grid) -> tuple[Array, Array, Array]:
        def of_block(block: slice) -> Spread:
            mean = grid.left[:, block].T @ grid.right
            variance = np.zeros(mean.shape)
            grid.leaves.add_spreads(grid.high[self.two_state, block], mean, variance)
            return mix(self._log_weights(grid, block).ravel(), mean.ravel(), variance.ravel())

        log_z, mean, variance = reduce(merge, map(of_block, self.blocks))
        half = len(grid.variance) / 2
        return log_z + grid.log_volume, mean - half, variance + half


def _runs(layers: Layers, states: int) -> list[slice]:
    """The high half's states, in runs that make up about this many cells of the grid."""
    step = max(1, states // layers.low.size)
    return [slice(start, start + step) for start in range(0, layers.high.size, step)]


def _numbers(half: Half, states: Array) -> Array:
    """(units of the half, states) state numbers."""
    numbers = np.unravel_index(states, half.shape) if half.shape else ()
    return np.array(numbers, np.int64).reshape(len(half.units), len(states))


def _features(literals: Literals, half: Half) -> Array:
    """(features, states of the half)"""
    used, index = np.unique(half.features, return_inverse=True)
    numbers = _numbers(half, np.arange(half.size))
    values = np.ones((len(used), half.size))
    state = numbers[np.searchsorted(half.units, literals.unit[used[1:]])]
    values[1:] = np.where(state == literals.state[used[1:], None], 1, literals.off[used[1:], None])
    return products_at(values, index.reshape(half.features.shape))
