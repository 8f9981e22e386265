"""Variable elimination, and plain passes over its tables: one numpy expression a step."""

from collections.abc import Callable

import numpy as np

from pgmbm.backends.scipy.exact.solver import Spread, choose, finite, log_sum, mix, normalise
from pgmbm.ir.arguments import Array
from pgmbm.lower.elimination.buckets import Schedule, Tables, spread


class Passes:
    """Each method takes the given log-tables as one (entries, columns) array.

    States are (n, units) state numbers.
    """

    def __init__(self, schedule: Schedule, threads: int | None) -> None:
        self.schedule, self.threads = schedule, threads

    def log_partition(self, given: Array) -> Array:
        return self._forward(given, log_sum, self.schedule.reused)[0]

    def marginals(self, given: Array) -> tuple[Array, Array]:
        """log Z, and the probability of every entry of the given tables."""
        schedule = self.schedule
        log_z, tables = self._forward(given, log_sum, schedule.kept)
        marginals = np.ones((schedule.reused[-1], given.shape[1]))
        for step in reversed(range(len(schedule.summed))):
            joint = normalise(self._product(tables, schedule.kept, step))[1]
            result = schedule.n_given + step
            if len(schedule.scope(result)):
                joint *= self._view(marginals, schedule.reused, result, step)
            for table in schedule.inputs_of(step):
                view = self._view(marginals, schedule.reused, table, step)
                absent = tuple(np.flatnonzero(np.not_equal(view.shape, joint.shape)))
                view[...] = joint.sum(axis=absent, keepdims=True)
        return log_z, marginals[: len(given)]

    def maximise(self, given: Array) -> tuple[Array, Array]:
        score, tables = self._forward(given, lambda x: x.max(axis=0), self.schedule.kept)
        columns = np.arange(given.shape[1])
        return score, self._trace(tables, columns, lambda x: x.argmax(axis=0))

    def draw(self, given: Array, columns: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        log_z, tables = self._forward(given, log_sum, self.schedule.kept)
        each = np.arange(len(columns))
        return log_z, self._trace(tables, columns, lambda x: choose(normalise(x)[1], each, rng))

    def spread(self, given: Array) -> Spread:
        """Every entry carries the mean and variance of the score of what was summed into it."""
        schedule, places = self.schedule, self.schedule.reused
        layers = np.zeros((3, places[-1], given.shape[1]))
        layers[0, : len(given)], layers[1, : len(given)] = given, finite(given)
        for step in range(len(schedule.summed)):
            mixed = mix(*(self._product(layer, places, step) for layer in layers))
            for layer, values in zip(layers, mixed, strict=True):
                self._view(layer, places, schedule.n_given + step, step)[...] = values
        return Spread(*layers[:, places[schedule.roots]].sum(axis=1))

    def _forward(
        self, given: Array, reduce: Callable[[Array], Array], places: Array
    ) -> tuple[Array, Array]:
        schedule = self.schedule
        tables = np.empty((places[-1], given.shape[1]))
        tables[: len(given)] = given
        for step in range(len(schedule.summed)):
            result = self._view(tables, places, schedule.n_given + step, step)
            result[...] = reduce(self._product(tables, places, step))
        return tables[places[schedule.roots]].sum(axis=0), tables

    def _view(self, tables: Array, places: Array, table: int, step: int) -> Array:
        """A table with the axes of a step: its summed unit, its result's units, the columns."""
        schedule = self.schedule
        axes = [int(schedule.summed[step]), *schedule.scope(schedule.n_given + step).tolist()]
        scope = schedule.scope(table)
        flat = tables[places[table] : places[table] + schedule.sizes[table]]
        own = flat.reshape(*schedule.n_states[scope].tolist(), tables.shape[1])
        where = [axes.index(unit) for unit in scope.tolist()]
        ordered = own.transpose(*sorted(range(len(where)), key=where.__getitem__), len(where))
        return ordered[tuple(slice(None) if i in where else None for i in range(len(axes)))]

    def _product(self, tables: Array, places: Array, step: int) -> Array:
        first, *rest = (self._view(tables, places, t, step) for t in self.schedule.inputs_of(step))
        return sum(rest, first)

    def _trace(self, tables: Array, columns: Array, pick: Callable[[Array], Array]) -> Array:
        """Set the units in reverse order, each by `pick` from its (states, n) log-weights."""
        schedule = self.schedule
        states = np.zeros((len(schedule.n_states), len(columns)), np.int64)
        for step in np.flatnonzero(schedule.summed >= 0)[::-1].tolist():
            unit = schedule.summed[step]
            options = np.arange(schedule.n_states[unit])[:, None]
            log_weights = np.zeros((len(options), len(columns)))
            for table in schedule.inputs_of(step):
                entry = np.zeros((1, 1), np.int64)
                for axis in schedule.scope(table):
                    state = options if axis == unit else states[axis]
                    entry = entry * schedule.n_states[axis] + state
                log_weights += tables[schedule.kept[table] + entry, columns]
            states[unit] = pick(log_weights)
        return states.T


class Elimination:
    """A `Solver` for `Tables`.

    A Gaussian of field f and variance v is integrated first, to the table v f^2 / 2: its highest
    score, of which it falls short by half a chi-square whatever the discrete units do.
    """

    def __init__(self, tables: Tables, passes: Passes) -> None:
        self.tables, self.passes, self.units = tables, passes, tables.model.units
        self.scatter = spread(tables)
        self.gather = self.scatter.T
        self.n_weights = self.scatter.shape[1]
        sizes = tables.sizes[: len(self.units.gaussians)]
        #: The Gaussian of each entry of a field's table, and each one's first entry.
        self.owners, self.firsts = np.repeat(np.arange(len(sizes)), sizes), sizes.cumsum() - sizes

    def log_partition(self, theta: Array) -> Array:
        return self.passes.log_partition(self._given(theta)[0]) + self._log_volume(theta)

    def moments(self, theta: Array) -> tuple[Array, Array]:
        given, means = self._given(theta)
        log_z, marginals = self.passes.marginals(given)
        marginals[: len(means)] *= means
        squares = self._variance(theta)
        np.add.at(squares, self.owners, marginals[: len(means)] * means)
        return log_z + self._log_volume(theta), np.concatenate([self.gather @ marginals, squares])

    def maximise(self, theta: Array) -> tuple[Array, Array]:
        given, means = self._given(theta)
        score, numbers = self.passes.maximise(given)
        return score, self._states(numbers, means, np.arange(len(score)))

    def draw(self, theta: Array, columns: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        given, means = self._given(theta)
        log_z, numbers = self.passes.draw(given, columns, rng)
        states, sigma = self._states(numbers, means, columns), self._variance(theta) ** 0.5
        states[:, self.units.gaussians] += rng.normal(scale=sigma.T[columns])
        return log_z + self._log_volume(theta), states

    def spread(self, theta: Array) -> Spread:
        log_z, mean, variance = self.passes.spread(self._given(theta)[0])
        half = len(self.firsts) / 2
        return Spread(log_z + self._log_volume(theta), mean - half, variance + half)

    def _variance(self, theta: Array) -> Array:
        return -0.5 / theta[self.n_weights :]

    def _log_volume(self, theta: Array) -> Array:
        return np.log(2 * np.pi * self._variance(theta)).sum(axis=0) / 2

    def _given(self, theta: Array) -> tuple[Array, Array]:
        """The log-tables, and the Gaussians' means in each state of their neighbours."""
        given = self.scatter @ theta[: self.n_weights]
        fields = given[: len(self.owners)]
        means = fields * self._variance(theta)[self.owners]
        fields *= means / 2
        return given, means

    def _states(self, numbers: Array, means: Array, columns: Array) -> Array:
        """Unit values, with each Gaussian at its mean given these discrete states."""
        tables, states = self.tables, self.units.values_from_numbers(numbers).astype(np.float64)
        axes = slice(tables.starts[len(self.firsts)])
        entries = np.repeat(self.firsts[:, None], len(columns), axis=1)
        steps = numbers[:, tables.scopes[axes]] * tables.strides[axes]
        np.add.at(entries, tables.owners[axes], steps.T)
        states[:, self.units.gaussians] = means[entries, columns].T
        return states
