"""Passes over a schedule, one numpy expression a step."""

from collections.abc import Callable

import numpy as np

from pgmbm.backends.scipy.exact.solver import Spread, choose, finite, log_sum, mix, normalise
from pgmbm.ir.arguments import Array
from pgmbm.lower.elimination.schedule import Schedule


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
