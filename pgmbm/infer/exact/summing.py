"""Going through a sum batch by batch, here or on workers, and merging in one fixed order."""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import cached_property, reduce
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

import numpy as np

from pgmbm.backends.blas_threads import blas_threads
from pgmbm.backends.scipy.exact.folding import Folded, Folder
from pgmbm.infer.cluster import in_order
from pgmbm.infer.exact.engine import Engine
from pgmbm.infer.exact.runner import Runner
from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import InvalidValueError
from pgmbm.lower.elimination.cost import Task

T = TypeVar("T")


class Batch(NamedTuple):
    """Some rows, repeated for each of some slices."""

    n_rows: int
    values: Array
    folded: Folded

    def by_slice(self, columns: Array) -> Array:
        """(columns, ...) -> (slices, rows, ...)"""
        return columns.reshape(len(columns) // self.n_rows, self.n_rows, *columns.shape[1:])

    def whole(self, free_part: Array) -> Array:
        """(slices, rows) scores or log-weights, given those of the free units."""
        return self.by_slice(free_part + self.folded.constant)


class Sum:
    """A runner, bound to one vector of parameters."""

    def __init__(self, runner: Runner, parameters: Array) -> None:
        self.runner, self.solver, self.fold = runner, runner.solver, runner.fold
        self.folder = Folder(self.fold, np.ascontiguousarray(parameters, np.float64))

    def __reduce__(self) -> tuple[Any, ...]:
        return Sum, (self.runner, self.folder.parameters)

    @cached_property
    def slot_order(self) -> Array:
        """Takes the fixed slots, followed by the free ones, to the model's order."""
        return np.argsort(self.fold.model.units.slots(np.append(self.fold.fixed, self.fold.free)))

    def batches(self, rows: Array, slices: range) -> Iterator[Batch]:
        for values in self.runner.batches(rows, slices):
            yield Batch(len(rows), values, self.folder.apply(values))

    def states(self, fixed: Array, free: Array) -> Array:
        states = np.empty((len(free), self.fold.model.n_units))
        states[:, self.fold.fixed], states[:, self.fold.free] = fixed, free
        return states


def bound(engine: Engine, task: Task, parameters: Array, rows: Array, *, shared_out: bool) -> Sum:
    runner, model = engine.runner(len(rows), task, shared_out=shared_out), engine.problem.model
    n_clamped = len(engine.problem.clamped)
    n_parameters = model.n_parameters + len(model.units.gaussians)
    if np.shape(rows)[1:] != (n_clamped,) or np.shape(parameters) != (n_parameters,):
        raise InvalidValueError(
            f"expected {n_parameters} parameters and rows of {n_clamped} values, "
            f"not shapes {np.shape(parameters)} and {np.shape(rows)}"
        )
    return Sum(runner, parameters)


def summed(
    engine: Engine,
    task: Task,
    answer: Callable[..., T],
    merge: Callable[[T, T], T],
    parameters: Array,
    *columns: Array,
) -> Iterator[tuple[slice, T]]:
    """Runs of rows, each with answer(sum, batch, ...) merged over its slices.

    `columns` are the rows, and then further arrays by row, which `answer` is given its part of.
    """
    columns = tuple(map(np.asarray, columns))
    total = bound(engine, task, parameters, columns[0], shared_out=True)
    pieces = total.runner.pieces(len(columns[0]))
    if total.runner.is_direct:
        with blas_threads(engine.threads):
            for rows, slices in pieces:
                yield _piece(total, answer, merge, rows, slices, *(c[rows] for c in columns))
        return
    # Rounding depends on the layout in memory, which pickling would change.
    items = (
        (answer, merge, rows, slices, *(np.ascontiguousarray(c[rows]) for c in columns))
        for rows, slices in pieces
    )
    with closing(in_order(engine.executor, _piece, (total,), items)) as found:
        for rows, parts in groupby(found, lambda part: part[0]):
            yield rows, reduce(merge, (part for _, part in parts))


def _piece(
    total: Sum,
    answer: Callable[..., T],
    merge: Callable[[T, T], T],
    place: slice,
    slices: range,
    rows: Array,
    *more: Array,
) -> tuple[slice, T]:
    return place, reduce(merge, (answer(total, b, *more) for b in total.batches(rows, slices)))
