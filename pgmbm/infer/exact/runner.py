"""A plan made ready to run, and the order in which it takes rows and slices."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from pgmbm.backends import exact_kernels
from pgmbm.backends.scipy.exact.solver import Solver
from pgmbm.ir.arguments import Array
from pgmbm.lower.elimination.fold import Fold
from pgmbm.lower.elimination.plan import ExactPlan, Problem, count_pieces


@dataclass(frozen=True)
class Runner:
    problem: Problem
    plan: ExactPlan
    fold: Fold
    #: How many pairs of a row and a slice go to the solver at once.
    batch: int
    backend: str
    threads: int | None
    solver: Solver

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker gets the plan that was found here, and makes its own solver."""
        parts = self.problem, self.plan, self.fold, self.batch
        return _on_worker, (*parts, self.backend, self.threads or 1)

    @property
    def is_direct(self) -> bool:
        """Whether it is a few matrix products, which take about as long as sending their rows."""
        return self.plan.structure is None and self.plan.cost.slices == 1

    def pieces(self, n_rows: int, *, shared_out: bool = True) -> Iterator[tuple[slice, range]]:
        """Either a batch of rows in all their slices, or one row in some of its slices."""
        slices, size = self.plan.cost.slices, n_rows * self.plan.cost.slices
        if shared_out and not self.is_direct:
            seconds = self.plan.seconds_for(n_rows / self.problem.n_rows)
            size = math.ceil(size / count_pieces(self.plan, seconds, math.ceil(size / self.batch)))
            if size > self.batch:
                size += -size % self.batch
        step = max(1, min(size, self.batch) // slices)
        for start in range(0, n_rows, step):
            for first in range(0, slices, size):
                yield slice(start, min(start + step, n_rows)), range(slices)[first : first + size]

    def batches(self, rows: Array, slices: range) -> Iterator[Array]:
        """All fixed values: a piece's rows again for each of some of its slices."""
        for first in range(slices.start, slices.stop, self.batch):
            yield self._values(rows, np.arange(first, min(first + self.batch, slices.stop)))

    def _values(self, rows: Array, slices: Array) -> Array:
        (forced, states), sliced = self.problem.forced, self.plan.sliced
        if len(forced) + len(sliced) == 0:
            return rows
        units = self.fold.model.units.take(np.concatenate([forced, sliced]))
        numbers = np.empty((len(slices), len(units)), np.int64)
        numbers[:, : len(forced)] = states
        for column in range(len(forced), len(units)):
            slices, numbers[:, column] = np.divmod(slices, units.n_states[column])
        extra = np.repeat(units.values_from_numbers(numbers), len(rows), axis=0)
        return np.hstack([np.tile(rows, (len(numbers), 1)), extra], dtype=np.float64)


def _on_worker(
    problem: Problem, plan: ExactPlan, fold: Fold, batch: int, backend: str, threads: int
) -> Runner:
    solver = exact_kernels(backend).solver(fold.reduced, plan.structure, threads)
    return Runner(problem, plan, fold, batch, backend, threads, solver)
