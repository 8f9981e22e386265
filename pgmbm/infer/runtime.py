"""Where kernels run, and how long runs are cut up so that Python gets a turn."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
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
from pgmbm.lower.plan import Plan

# In units of `Plan.cost`: about a tenth of a second on each backend.
_BURST_WORK = {"numba": 4e9, "scipy": 1e8}


@dataclass(frozen=True)
class Runtime:
    backend: str = "auto"
    threads: int | None = None
    budget: Budget = field(default_factory=Budget)
    executor: "Executor | None" = None

    def __post_init__(self) -> None:
        one_of("backend", self.backend, ("auto", *backends.BACKENDS))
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
        machine = {"backend": self.backend, "threads": self.threads, "executor": self.executor}
        prepare = partial(exact.prepare, model, clamped, **machine)
        engine = prepare(budget=self.budget, n_rows=n_rows)
        if repeats == 1:
            return engine
        # With more at stake, a longer search and compiled kernels may pay.
        longer = replace(self.budget, seconds=self.budget.seconds * repeats)
        return prepare(budget=longer, n_rows=n_rows * repeats)


def bursts(kernels: Kernels[Any], chains: int, steps: int, sweeps_each: int = 1) -> Iterator[slice]:
    """Runs of steps short enough for progress and Ctrl-C.

    Sums are rounded where they end, so a piece of a set of chains must give the whole set's count.
    """
    work = max(chains, 32) * kernels.plan.cost * sweeps_each
    length = max(1, int(_BURST_WORK[kernels.name] / work))
    return (slice(first, min(first + length, steps)) for first in range(0, steps, length))
