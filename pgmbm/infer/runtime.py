"""Where work runs: on which backend, threads and executor, and within what budget."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

from pgmbm import backends
from pgmbm.backends.blas_threads import blas_threads
from pgmbm.backends.interface import Kernels
from pgmbm.infer import exact
from pgmbm.infer.cluster import Executor, check_executor
from pgmbm.ir.arguments import Array, whole
from pgmbm.ir.errors import InvalidValueError, one_of
from pgmbm.ir.model import Model
from pgmbm.lower.elimination.cost import Budget
from pgmbm.lower.elimination.plan import Problems
from pgmbm.lower.plan import Plan


@dataclass(frozen=True)
class Runtime:
    backend: str = "auto"
    threads: int | None = None
    budget: Budget = field(default_factory=Budget)
    executor: "Executor | None" = None
    asked: Problems | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        backends.arrays_of(one_of("backend", self.backend, backends.choices()))
        if self.threads is not None:
            whole("threads", self.threads)
        if not isinstance(self.budget, Budget):
            raise InvalidValueError(f"budget must be a pgmbm.Budget, not {self.budget!r}")
        check_executor(self.executor)

    def blas_threads(self) -> AbstractContextManager[Any]:
        """Hold BLAS to the same number of threads as the kernels."""
        return blas_threads(self.threads)

    def kernels(self, plan: Plan, chains: int, sweeps: float) -> Kernels[Any]:
        """Kernels for a job of this many chains and sweeps."""
        name = backends.choose(self.backend, plan, chains, sweeps)
        return backends.build(name, plan, self.threads)

    def engine(self, model: Model, clamped: Array, n_rows: int, repeats: int = 1) -> exact.Engine:
        """An exact engine for `n_rows` rows at a time, each time within the budget."""

        def prepare(budget: Budget, n_rows: int) -> exact.Engine:
            return exact.prepare(
                model,
                clamped,
                budget=budget,
                backend=self.backend,
                threads=self.threads,
                executor=self.executor,
                n_rows=n_rows,
                asked=self.asked,
            )

        engine = prepare(self.budget, n_rows)
        if repeats == 1:
            return engine
        # With more at stake, a longer search and compiled kernels may pay.
        longer = replace(self.budget, seconds=self.budget.seconds * repeats)
        return prepare(longer, n_rows * repeats)
