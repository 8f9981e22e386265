"""Plan -> kernels. A backend is imported only when it is chosen."""

from importlib import import_module
from typing import Any

from pgmbm.backends.interface import Kernels
from pgmbm.ir.errors import one_of
from pgmbm.lower.plan import Plan

BACKENDS = {
    "scipy": ("pgmbm.backends.scipy.kernels", "ScipyKernels"),
    "numba": ("pgmbm.backends.numba.kernels", "NumbaKernels"),
}

# In units of `Plan.cost`: what scipy does in about a second, which is what loading numba takes,
# and what its numpy calls cost, however few the chains, for each colour and each batch in one.
_WORTH_COMPILING = 1e9
_CALL_OVERHEAD = 2.5e4


def choose(backend: str, plan: Plan, chains: int, sweeps: float) -> str:
    """Resolve "auto" by the size of the job alone, so that a seed gives the same result again."""
    if one_of("backend", backend, ("auto", *BACKENDS)) != "auto":
        return backend
    work = sweeps * chains * plan.cost
    if sweeps and work <= _WORTH_COMPILING:
        # Categorical units make a batch for each number of states.
        calls = sum(1 + len(list(plan.layout.units.batches(units))) for units in plan.colours)
        work += sweeps * _CALL_OVERHEAD * calls
    return "numba" if work > _WORTH_COMPILING else "scipy"


def build(backend: str, plan: Plan, threads: int | None = None) -> Kernels[Any]:
    module, name = BACKENDS[backend]
    return getattr(import_module(module), name)(plan, threads)
