"""Planning: from a model and a budget to something that queries can run on."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pgmbm.backends.scipy.exact.solver import Solver
from pgmbm.infer.exact.backends import MACHINES, make_solver
from pgmbm.ir.arguments import Array, whole
from pgmbm.ir.errors import InvalidValueError, one_of
from pgmbm.ir.model import Model
from pgmbm.lower.elimination.cost import Budget, Cost, Task, refusal
from pgmbm.lower.elimination.fold import Fold
from pgmbm.lower.elimination.layers import Layers
from pgmbm.lower.elimination.plan import CLOSED_FORM, Plan, Problem, plan

#: About what it takes to import numba and load its cached kernels.
_NUMBA_START_SECONDS = 0.6
#: Planning in plain Python takes longer than that on a larger graph.
_MAX_INTERPRETED_EDGES = 50_000


@dataclass(frozen=True)
class Runner:
    """A plan, made ready to run."""

    problem: Problem
    plan: Plan
    fold: Fold
    solver: Solver
    #: How many pairs of a row and a slice go to the solver at once.
    batch: int
    blas_threads: int | None

    def batches(self, rows: Array) -> Iterator[tuple[slice, Array]]:
        """Some rows, and all fixed values: those rows again for each of some slices."""
        slices = self.plan.cost.slices
        n_slices = min(slices, self.batch)
        n_rows = self.batch // n_slices
        for start in range(0, len(rows), n_rows):
            part = slice(start, min(start + n_rows, len(rows)))
            for first in range(0, slices, n_slices):
                yield (
                    part,
                    self._values(rows[part], np.arange(first, min(first + n_slices, slices))),
                )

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


@dataclass(frozen=True)
class Engine:
    """How to sum a model with some units clamped. It holds structure, and no weights."""

    problem: Problem
    plan: Plan
    budget: Budget
    backend: str
    threads: int | None

    @property
    def cost(self) -> Cost:
        """Of `log_partition` on all the rows at stake."""
        return self.plan.cost

    def runner(self, n_rows: int, task: Task) -> Runner:
        """For this task on this many rows, if the budget allows it."""
        if task in self._runners:
            chosen = self._runners[task].plan
        elif self.plan.room.least(task) <= self.budget.memory:
            chosen = self.plan
        else:
            chosen = plan(self.problem, self.budget, MACHINES[self.backend], task)
        each = (chosen.cost.seconds - chosen.start_seconds) / self.problem.n_rows
        seconds = task.passes * (chosen.start_seconds + n_rows * each)
        memory = chosen.room.least(task) or chosen.cost.memory
        _require(chosen, replace(chosen.cost, seconds=seconds, memory=memory), self.budget)
        if task not in self._runners:
            self._runners[task] = self._ready(chosen, task)
        return self._runners[task]

    @cached_property
    def _runners(self) -> dict[Task, Runner]:
        return {}

    def _solver(self, chosen: Plan) -> tuple[Fold, Solver]:
        for runner in self._runners.values():
            if runner.plan is chosen:
                return runner.fold, runner.solver
        fold = chosen.fold or self.problem.fold(chosen.sliced)
        return fold, make_solver(fold.reduced, chosen.structure, self.backend, self.threads)

    def _ready(self, chosen: Plan, task: Task) -> Runner:
        fold, solver = self._solver(chosen)
        entries = sum(cut.entries[:, 0].size for cut in fold.cuts)
        sources = (16 if fold.monomials else 2) * fold.n_sources
        batch = chosen.room.batch(task, self.budget, sources + 32 * (fold.n_targets + entries))
        # BLAS's threads spin between products, on the cores that the kernels' threads need.
        has_kernel = isinstance(chosen.structure, Layers) and chosen.structure.n_two_state > 0
        blas_threads = 1 if has_kernel and self.backend == "numba" else self.threads
        return Runner(self.problem, chosen, fold, solver, batch, blas_threads)


def prepare(
    model: Model,
    clamped: Array,
    *,
    budget: Budget = Budget(),  # noqa: B008 (it is frozen)
    backend: str = "auto",
    threads: int | None = None,
    n_rows: int = 1,
) -> Engine:
    """Plan exact inference, or raise `BudgetError` before anything large is allocated.

    `clamped` lists ascending unit indices, every input among them. `n_rows` rows of their values
    are at stake: that sets the search effort and the backend, and must fit the budget. The plan
    serves any parameters that keep the model's hard zeros and add none.
    """
    one_of("backend", backend, ["auto", *MACHINES])
    problem = Problem(model, _checked(model, clamped), max(1, whole("n_rows", n_rows, minimum=0)))
    if backend == "auto":
        backend, chosen = _cheaper_backend(problem, budget)
    else:
        chosen = plan(problem, budget, MACHINES[backend])
    _require(chosen, chosen.cost, budget)
    return Engine(problem, chosen, budget, backend, threads)


def _checked(model: Model, clamped: Array) -> Array:
    clamped = np.array(clamped, np.int64)
    if (np.diff(clamped, prepend=-1, append=model.n_units) <= 0).any():
        raise InvalidValueError(
            f"clamped units must be ascending indices below {model.n_units}, not {clamped}"
        )
    if len(missing := np.setdiff1d(model.units.inputs, clamped)):
        raise InvalidValueError(
            f"the input {model.units.label(missing[0])!r} has no value; "
            f"a model with inputs needs them all, for every query"
        )
    return clamped


def _cheaper_backend(problem: Problem, budget: Budget) -> tuple[str, Plan]:
    if len(problem.edges) <= _MAX_INTERPRETED_EDGES:
        brief = replace(budget, seconds=min(budget.seconds, _NUMBA_START_SECONDS))
        plain = plan(problem, brief, MACHINES["scipy"])
        if plain.cost.fits(brief) or plain.cost.is_partial or _is_linear(plain):
            return "scipy", plain
    fused = plan(problem, budget, MACHINES["numba"])
    return "scipy" if fused.structure is None else "numba", fused


def _is_linear(chosen: Plan) -> bool:
    """Whether it is as cheap as reading the rows, which no estimate could beat."""
    return chosen.cost.method == CLOSED_FORM and chosen.cost.slices == 1


def _require(chosen: Plan, cost: Cost, budget: Budget) -> None:
    if not (cost.fits(budget) or _is_linear(chosen)):
        raise refusal(cost, budget)
