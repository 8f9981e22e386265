"""Passes over a schedule: in the linear domain where that is provably safe, else in logs."""

import itertools

import numpy as np

from pgmbm.backends.numba.exact import steps
from pgmbm.backends.numba.exact.blocks import steady_axes
from pgmbm.backends.numba.exact.steps import LINEAR, LOG_MAX, LOG_SUM
from pgmbm.backends.numba.pool import board_for, thread_count
from pgmbm.backends.scipy.exact.passes import Passes
from pgmbm.backends.scipy.exact.solver import Spread, finite
from pgmbm.ir.arguments import Array
from pgmbm.ir.rows import row_chunks
from pgmbm.lower.elimination.schedule import Schedule

#: Kernels return to Python after about this many entries.
_RUN_ENTRIES, _IDLE_STEPS = 2**24, 64
#: The entries in a line of the cache, which no window exceeds.
_LINE = 8
_MOST_SPARE_BYTES = 2**28


class FusedPasses(Passes):
    def __init__(self, schedule: Schedule, threads: int | None) -> None:
        schedule = schedule._replace(scopes=schedule.scopes.copy())
        steady_axes(schedule)
        super().__init__(schedule, threads)
        self.roots = schedule.roots
        #: The tables of the last log Z, by their shape: fresh pages can cost more than the sum.
        self._spare: dict[tuple[int, ...], Array] = {}
        run = np.cumsum(schedule.work) // _RUN_ENTRIES
        # Helper threads leave during a long stretch of small steps, and a new run calls them back.
        large = np.flatnonzero(schedule.sizes[schedule.n_given :] >= steps.MIN_THREADED_ENTRIES)
        returns = large[np.diff(large, prepend=0) > _IDLE_STEPS]
        ends = np.union1d(np.flatnonzero(np.diff(run, prepend=-1, append=-1)), returns).tolist()
        self.runs = list(itertools.pairwise(ends))

    def log_partition(self, given: Array) -> Array:
        log_z, tables, _ = self._sum(given, self.schedule.reused)
        if tables.nbytes <= _MOST_SPARE_BYTES:
            self._spare[tables.shape] = tables
        return log_z

    def marginals(self, given: Array) -> tuple[Array, Array]:
        log_z, tables, domain = self._sum(given, self.schedule.kept)
        marginals = np.empty((len(tables), self.schedule.reused[-1]))
        marginals[:, : len(given)] = 1.0
        for run in reversed(self.runs):
            steps.backward(self.schedule, run, domain != LINEAR, tables, marginals)
        return log_z, marginals[:, : len(given)].T

    def maximise(self, given: Array) -> tuple[Array, Array]:
        score, tables = self._in_logs(given, self.schedule.kept, LOG_MAX)
        return score, self._states(tables, LOG_MAX, np.arange(len(tables)), None)

    def draw(self, given: Array, columns: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        log_z, tables, domain = self._sum(given, self.schedule.kept)
        return log_z, self._states(tables, domain, np.ascontiguousarray(columns), rng)

    def spread(self, given: Array) -> Spread:
        places = self.schedule.reused
        layers = np.zeros((given.shape[1], 3, places[-1]))
        layers[:, 0, : len(given)], layers[:, 1, : len(given)] = given.T, finite(given.T)
        for run in self.runs:
            steps.spread(self.schedule, run, layers)
        return Spread(*layers[:, :, places[self.roots]].sum(axis=2).T)

    def _sum(self, given: Array, places: Array) -> tuple[Array, Array, int]:
        """log Z, the tables, and the domain that they are in."""
        tables, log_z = self._with_room(given, places), np.zeros(given.shape[1])
        ranges = np.empty((len(tables), len(self.schedule.sizes), 2))
        steps.enter_linear(places, self.schedule.n_given, tables, ranges, log_z)
        if self._run(places, LINEAR, tables, ranges, log_z):
            return log_z, tables, LINEAR
        del tables
        return *self._in_logs(given, places, LOG_SUM), LOG_SUM

    def _in_logs(self, given: Array, places: Array, domain: int) -> tuple[Array, Array]:
        tables = self._with_room(given, places)
        self._run(places, domain, tables, np.empty((0, 0, 2)), np.empty(0))
        return tables[:, places[self.roots]].sum(axis=1), tables

    def _run(self, places: Array, domain: int, tables: Array, ranges: Array, scale: Array) -> bool:
        is_large = self.schedule.sizes.max(initial=0) * len(tables) >= steps.MIN_THREADED_ENTRIES
        threads, held = thread_count(self.threads) if is_large else 1, (tables, ranges, scale)
        return all(
            steps.forward(self.schedule, places, run, domain, *held, board_for(threads), threads)
            for run in self.runs
        )

    def _states(
        self, tables: Array, domain: int, columns: Array, rng: np.random.Generator | None
    ) -> Array:
        states = np.zeros((len(columns), len(self.schedule.n_states)), np.int64)
        for part in row_chunks(*states.shape):
            shape = states[part].shape
            uniforms = np.zeros(shape) if rng is None else rng.random(shape)
            steps.trace(self.schedule, domain, tables, columns[part], uniforms, states[part])
        return states

    def _with_room(self, given: Array, places: Array) -> Array:
        """Each column's tables, from the start of a cache line, with room to read past them."""
        shape = given.shape[1], (places[-1] // _LINE + 2) * _LINE
        tables = self._spare.pop(shape, None)
        self._spare.clear()
        if tables is None:
            buffer = np.empty(shape[0] * shape[1] + _LINE)
            skip = -(buffer.ctypes.data // 8) % _LINE
            tables = buffer[skip : skip - _LINE].reshape(shape)
        tables[:, : len(given)] = given.T
        return tables
