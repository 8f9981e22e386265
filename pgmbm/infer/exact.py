"""Exact inference by variable elimination, which `lower/elimination/` plans.

`prepare` plans once, and gives an `Engine`. Each query then takes a vector of `parameters` and
(n, clamped units) `rows` of values. A sum too large for memory is *sliced*: some units are fixed
to each of their joint states in turn, and the answers for the slices are combined as a mixture.

The calls run `log_partition`, `summed`, `_piece`, and then the backend's `Solver`.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

import numpy as np

from pgmbm.backends import BACKENDS, COMPILED, REFERENCE, choices, exact_kernels
from pgmbm.backends.blas_threads import blas_threads
from pgmbm.backends.scipy.exact.folding import Folded, Folder
from pgmbm.backends.scipy.exact.solver import Solver, Spread, choose, finite, merge, mix, normalise
from pgmbm.infer.cluster import Executor, in_order
from pgmbm.ir.arguments import Array, Seed, generator, positive, whole
from pgmbm.ir.condition import ImpossibleEvidenceError
from pgmbm.ir.errors import InvalidValueError, one_of
from pgmbm.ir.model import Model, refuse_constraints
from pgmbm.lower.elimination.cost import LOG_Z, MOMENTS, SPREAD, STATES, Budget, Cost, Task, refusal
from pgmbm.lower.elimination.fold import Fold
from pgmbm.lower.elimination.plan import (
    CLOSED_FORM,
    ExactPlan,
    Problem,
    Problems,
    count_pieces,
    plan,
    sliced_to_share,
)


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


#: About what it takes to import numba and load its cached kernels.
_COMPILED_START_SECONDS = 0.6
#: Planning in plain Python takes longer than that on a larger graph.
_MAX_INTERPRETED_EDGES = 50_000


@dataclass(frozen=True)
class Engine:
    """How to sum a model with some units clamped. It holds structure, and no weights."""

    problem: Problem
    plan: ExactPlan
    budget: Budget
    backend: str
    threads: int | None
    executor: "Executor | None" = None

    @property
    def cost(self) -> Cost:
        """Of `log_partition` on all the rows at stake."""
        return self.plan.cost

    def runner(self, n_rows: int, task: Task, *, shared_out: bool = True) -> Runner:
        """For this task on this many rows, if the budget allows it.

        Unless it is `shared_out`, the sum is sliced only as far as memory demands.
        """
        machine = exact_kernels(self.backend).machine
        if task not in self._plans:
            has_room = self.plan.room.least(task) <= self.budget.memory
            self._plans[task] = (
                self.plan if has_room else plan(self.problem, self.budget, machine, task)
            )
        chosen = self._plans[task]
        seconds = task.passes * chosen.seconds_for(n_rows / self.problem.n_rows)
        memory = chosen.room.least(task) or chosen.cost.memory
        _require(chosen, replace(chosen.cost, seconds=seconds, memory=memory), self.budget)
        if (task, shared_out) not in self._runners:
            if shared_out:
                chosen = sliced_to_share(self.problem, chosen, self.budget, machine, task)
            self._runners[task, shared_out] = self._ready(chosen, task)
        return self._runners[task, shared_out]

    @cached_property
    def _plans(self) -> dict[Task, ExactPlan]:
        return {}

    @cached_property
    def _runners(self) -> dict[tuple[Task, bool], Runner]:
        return {}

    def _ready(self, chosen: ExactPlan, task: Task) -> Runner:
        alike = next((each for each in self._runners.values() if each.plan is chosen), None)
        if alike is None:
            fold = chosen.fold or self.problem.fold(chosen.sliced)
            solver = exact_kernels(self.backend).solver(
                fold.reduced, chosen.structure, self.threads
            )
        else:
            fold, solver = alike.fold, alike.solver
        entries = sum(cut.entries[:, 0].size for cut in fold.cuts)
        sources = (16 if fold.monomials else 2) * fold.n_sources
        batch = chosen.room.batch(task, self.budget, sources + 32 * (fold.n_targets + entries))
        return Runner(self.problem, chosen, fold, batch, self.backend, self.threads, solver)


def prepare(
    model: Model,
    clamped: Array,
    *,
    budget: Budget = Budget(),  # noqa: B008 (it is frozen)
    backend: str = "auto",
    threads: int | None = None,
    executor: "Executor | None" = None,
    n_rows: int = 1,
    asked: Problems | None = None,
) -> Engine:
    """Plan exact inference, or raise `BudgetError` before anything large is allocated.

    `clamped` lists ascending unit indices, every input among them. `n_rows` rows of their values
    are at stake: that sets the search effort and the backend, and must fit the budget. The plan
    serves any parameters that keep the model's hard zeros and add none. `asked` keeps it for
    the next model of this structure.
    """
    one_of("backend", backend, choices())
    refuse_constraints("a plan of elimination", model)
    n_rows = max(1, whole("n_rows", n_rows, minimum=0))
    problem = (asked or Problems()).get(model, _checked(model, clamped), n_rows)
    if backend == "auto" or BACKENDS[backend].exact is None:
        backend, chosen = _cheaper_backend(problem, budget)
    else:
        chosen = plan(problem, budget, exact_kernels(backend).machine)
    _require(chosen, chosen.cost, budget)
    return Engine(problem, chosen, budget, backend, threads, executor)


def _checked(model: Model, clamped: Array) -> Array:
    clamped = np.array(clamped, np.int64)
    if (np.diff(clamped, prepend=-1, append=model.n_units) <= 0).any():
        raise InvalidValueError(
            f"clamped units must be ascending indices below {model.n_units}, not {clamped}"
        )
    if len(model.units.inputs) and len(missing := np.setdiff1d(model.units.inputs, clamped)):
        raise InvalidValueError(
            f"the input {model.units.label(missing[0])!r} has no value; "
            f"a model with inputs needs them all, for every query"
        )
    return clamped


def _cheaper_backend(problem: Problem, budget: Budget) -> tuple[str, ExactPlan]:
    if len(problem.edges) <= _MAX_INTERPRETED_EDGES:
        brief = replace(budget, seconds=min(budget.seconds, _COMPILED_START_SECONDS))
        plain = plan(problem, brief, exact_kernels(REFERENCE).machine)
        if plain.cost.fits(brief) or plain.cost.is_partial or _is_linear(plain):
            return REFERENCE, plain
    fused = plan(problem, budget, exact_kernels(COMPILED).machine)
    return REFERENCE if fused.structure is None else COMPILED, fused


def _is_linear(chosen: ExactPlan) -> bool:
    """Whether it is as cheap as reading the rows, which no estimate could beat."""
    return chosen.cost.method == CLOSED_FORM and chosen.cost.slices == 1


def _require(chosen: ExactPlan, cost: Cost, budget: Budget) -> None:
    if not (cost.fits(budget) or _is_linear(chosen)):
        raise refusal(cost, budget)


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


class _Mixture(NamedTuple):
    """The sum of some slices: each row's Z as exp(top) * total, and (rows, n) means given them.

    The two parts are kept apart because adding log(total) to a huge `top` would round it away.
    """

    top: Array
    total: Array
    means: tuple[Array, ...] = ()

    @property
    def log_z(self) -> Array:
        return self.top + np.log(np.maximum(self.total, 1))


def _mixture_of(log_weights: Array) -> tuple[_Mixture, Array]:
    """The mixture of (slices, rows), and each slice's share of its row."""
    if len(log_weights) == 1:
        return _Mixture(log_weights[0], np.ones(log_weights.shape[1])), np.ones(log_weights.shape)
    top = log_weights.max(axis=0)
    weights = np.exp(log_weights - finite(top))
    total = weights.sum(axis=0)
    return _Mixture(top, total), weights / np.maximum(total, 1)


def _merged(first: _Mixture, second: _Mixture) -> _Mixture:
    top = np.maximum(first.top, second.top)
    one, other = (part.total * np.exp(part.top - finite(top)) for part in (first, second))
    total = one + other
    one, other = ((weight / np.maximum(total, 1))[:, None] for weight in (one, other))
    pairs = zip(first.means, second.means, strict=True)
    return _Mixture(top, total, tuple(one * a + other * b for a, b in pairs))


def log_partition(engine: Engine, parameters: Array, rows: Array) -> Array:
    """The log of the total weight of the states that agree with each row; -inf if none has any."""
    log_z = np.empty(len(rows))
    for some, found in summed(engine, LOG_Z, _log_partition, _merged, parameters, rows):
        log_z[some] = found.log_z
    return log_z + engine.problem.model.offset


def _log_partition(total: Sum, batch: Batch) -> _Mixture:
    return _mixture_of(batch.whole(total.solver.log_partition(batch.folded.theta)))[0]


def moments(
    engine: Engine, parameters: Array, rows: Array, row_weights: Array
) -> tuple[Array, Array]:
    """`log_partition`, and the sum over rows of weight * E[statistics | row]."""
    log_z, total = np.empty(len(rows)), np.zeros(len(parameters))
    for some, found in summed(engine, MOMENTS, _moments, _merged, parameters, rows, row_weights):
        log_z[some] = found.log_z
        total += found.means[0][0]
    _require_possible(log_z, rows)
    return log_z + engine.problem.model.offset, total


def _moments(total: Sum, batch: Batch, row_weights: Array) -> _Mixture:
    """The rows are pooled, which is sound: a batch of several has all their slices."""
    free_part, expected = total.solver.moments(batch.folded.theta)
    found, shares = _mixture_of(batch.whole(free_part))
    pooled = np.zeros(len(total.folder.parameters))
    total.folder.add_moments(pooled, batch.folded, expected, (shares * row_weights).ravel())
    return found._replace(means=(pooled[None],))


def marginals(engine: Engine, parameters: Array, rows: Array) -> tuple[Array, Array]:
    """For each row, the mean of every slot and the variance of every modelled Gaussian."""
    model, log_z = engine.problem.model, np.empty(len(rows))
    units = model.units
    is_free = engine.problem.is_free[units.gaussians]
    means, variances = np.zeros((len(rows), units.n_slots)), np.zeros((len(rows), len(is_free)))
    for some, found in summed(engine, MOMENTS, _marginals, _merged, parameters, rows):
        log_z[some], (means[some], variances[some, is_free]) = found.log_z, found.means
    _require_possible(log_z, rows)
    variances[:, is_free] -= means[:, units.first_slot[units.gaussians[is_free]]] ** 2
    # Far from 0 that difference loses digits, but it cannot be less than sigma^2.
    floor = -0.5 / np.asarray(parameters)[model.n_parameters :]
    return means, np.maximum(variances, floor * is_free)


def _marginals(total: Sum, batch: Batch) -> _Mixture:
    """The means of all slots, and of the squares of the free Gaussians."""
    free_part, expected = total.solver.moments(batch.folded.theta)
    found, shares = _mixture_of(batch.whole(free_part))
    fixed, free = total.fold.fixed_units, total.fold.reduced.units
    slots = np.hstack([batch.folded.sources[:, : fixed.n_slots], expected[: free.n_slots].T])
    squares = expected[len(expected) - len(free.gaussians) :].T
    slots, squares = (np.einsum("sr,sri->ri", shares, batch.by_slice(x)) for x in (slots, squares))
    return found._replace(means=(slots.take(total.slot_order, axis=1), squares))


def most_probable(engine: Engine, parameters: Array, rows: Array) -> Array:
    """For each row, a (units,) state of lowest energy among those that agree with it."""
    best, states = np.empty(len(rows)), np.empty((len(rows), engine.problem.model.n_units))
    for some, found in summed(engine, STATES, _most_probable, _better, parameters, rows):
        best[some], states[some] = found
    _require_possible(best, rows)
    return states


def _most_probable(total: Sum, batch: Batch) -> tuple[Array, Array]:
    free_part, free = total.solver.maximise(batch.folded.theta)
    scores = batch.whole(free_part)
    columns = scores.argmax(axis=0) * batch.n_rows + np.arange(batch.n_rows)
    return scores.max(axis=0), total.states(batch.values[columns], free[columns])


def _better(first: tuple[Array, Array], second: tuple[Array, Array]) -> tuple[Array, Array]:
    wins = second[0] > first[0]
    return np.where(wins, second[0], first[0]), np.where(wins[:, None], second[1], first[1])


def energy_moments(
    engine: Engine, parameters: Array, rows: Array, temperature: float
) -> tuple[Array, Array, Array]:
    """For each row: log Z, and the mean and variance of the energy, at this temperature."""
    temperature, spreads = positive("temperature", temperature), np.empty((3, len(rows)))
    for some, found in summed(engine, SPREAD, _spread, merge, parameters / temperature, rows):
        spreads[:, some] = found
    (log_z, mean, variance), offset = spreads, engine.problem.model.offset
    _require_possible(log_z, rows)
    return log_z + offset / temperature, -temperature * mean - offset, temperature**2 * variance


def _spread(total: Sum, batch: Batch) -> Spread:
    log_z, mean, variance = total.solver.spread(batch.folded.theta)
    return mix(batch.whole(log_z), finite(batch.whole(mean)), batch.by_slice(variance))


def sample(engine: Engine, parameters: Array, rows: Array, n_samples: int, rng: Seed) -> Array:
    """(rows, n_samples, units) independent states, each from the distribution given its row.

    The slices draw from one stream in turn, so this runs here whatever the executor.
    """
    total, rows = bound(engine, STATES, parameters, rows, shared_out=False), np.asarray(rows)
    rng, n_samples = generator(rng), whole("n_samples", n_samples, minimum=0)
    log_z = np.full(len(rows), -np.inf)
    states = np.empty((len(rows), n_samples, engine.problem.model.n_units))
    with blas_threads(engine.threads if total.runner.is_direct else 1):
        for some, slices in total.runner.pieces(len(rows), shared_out=False):
            for batch in total.batches(rows[some], slices):
                log_z[some] = _draw(total, batch, log_z[some], states[some], rng)
    _require_possible(log_z, rows)
    return states


def _draw(total: Sum, batch: Batch, log_z: Array, states: Array, rng: np.random.Generator) -> Array:
    """Redraw each sample from these slices, with their share of the weight so far. Gives log Z."""
    theta, is_drawn = batch.folded.theta, np.ones(states.shape[:2], bool)
    if total.runner.plan.cost.slices > 1:
        found, shares = normalise(batch.whole(total.solver.log_partition(theta)))
        log_z, (_, share) = normalise(np.stack([log_z, found]))
        is_drawn = rng.random(is_drawn.shape) < share[:, None]
        owner = np.nonzero(is_drawn)[0]
        if len(owner) == 0:
            return log_z
        columns = choose(shares, owner, rng) * batch.n_rows + owner
        free = total.solver.draw(theta, columns, rng)[1]
    else:
        columns = np.nonzero(is_drawn)[0]
        free_part, free = total.solver.draw(theta, columns, rng)
        log_z = batch.whole(free_part)[0]
    states[is_drawn] = total.states(batch.values[columns], free)
    return log_z


def _require_possible(log_z: Array, rows: Array) -> None:
    if len(impossible := np.flatnonzero(log_z == -np.inf)) == 0:
        return
    if np.shape(rows)[1] == 0:
        raise ImpossibleEvidenceError("the model's hard constraints forbid every state: Z is 0")
    where = f" in row {impossible[0]}" if len(rows) > 1 else ""
    raise ImpossibleEvidenceError(
        f"the evidence{where} is impossible: hard constraints forbid every state that has it"
    )
