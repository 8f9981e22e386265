"""Planning: from a model and a budget to something that queries can run on."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pgmbm.backends import BACKENDS, COMPILED, REFERENCE, choices, exact_kernels
from pgmbm.infer.cluster import Executor
from pgmbm.infer.exact.runner import Runner
from pgmbm.ir.arguments import Array, whole
from pgmbm.ir.errors import InvalidValueError, one_of
from pgmbm.ir.model import Model
from pgmbm.lower.elimination.cost import Budget, Cost, Task, refusal
from pgmbm.lower.elimination.plan import CLOSED_FORM, ExactPlan, Problem, plan, sliced_to_share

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
) -> Engine:
    """ExactPlan exact inference, or raise `BudgetError` before anything large is allocated.

    `clamped` lists ascending unit indices, every input among them. `n_rows` rows of their values
    are at stake: that sets the search effort and the backend, and must fit the budget. The plan
    serves any parameters that keep the model's hard zeros and add none.
    """
    one_of("backend", backend, choices())
    problem = Problem(model, _checked(model, clamped), max(1, whole("n_rows", n_rows, minimum=0)))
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
    if len(missing := np.setdiff1d(model.units.inputs, clamped)):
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
