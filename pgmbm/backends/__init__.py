"""Plan -> kernels. A backend is imported only when it is chosen."""

from pkgutil import resolve_name
from typing import Any, NamedTuple

from pgmbm.backends.arrays import HOST, Arrays
from pgmbm.backends.exact import FUSED, PLAIN, ExactKernels
from pgmbm.backends.interface import Kernels
from pgmbm.ir.errors import InvalidValueError, one_of
from pgmbm.lower.plan import Plan


class Backend(NamedTuple):
    """All that is known of a backend before it is imported."""

    #: "module:class"
    kernels: str
    #: Roughly the seconds that training takes for a unit of `Plan.cost`, and for a colour.
    pace: tuple[float, float]
    #: Without these, its exact sums go to the backend that "auto" chooses.
    exact: ExactKernels | None = None
    is_compiled: bool = True
    #: "module:function" that gives its `Arrays`, unless they are on the host.
    device: str | None = None
    #: The types that it has one-site kernels for. None if it calls the types' own methods.
    unit_types: tuple[str, ...] | None = None

    def lacks(self, plan: Plan) -> list[str]:
        """The names of the plan's unit types that it cannot sample."""
        names = [each.name for each in plan.layout.units.types]
        return [] if self.unit_types is None else [n for n in names if n not in self.unit_types]


BACKENDS = {
    "scipy": Backend(
        "pgmbm.backends.scipy.kernels:ScipyKernels", (1e-9, 1e-4), PLAIN, is_compiled=False
    ),
    "numba": Backend(
        "pgmbm.backends.numba.kernels:NumbaKernels",
        (1e-10, 0.0),
        FUSED,
        unit_types=("binary", "spin", "gaussian", "categorical"),
    ),
    "cuda": Backend(
        "pgmbm.backends.cuda.kernels:CudaKernels",
        (1e-12, 1e-4),
        device="pgmbm.backends.cuda.device:current",
        unit_types=("binary", "spin", "gaussian", "categorical"),
    ),
}
#: What "auto" chooses between: the one that starts at once, and the one that is then faster.
REFERENCE, COMPILED = "scipy", "numba"

# In units of `Plan.cost`: what scipy does in about a second, which is what loading numba takes,
# and what its numpy calls cost, however few the chains, for each colour and each batch in one.
_WORTH_COMPILING = 1e9
_CALL_OVERHEAD = 2.5e4


def choices() -> tuple[str, ...]:
    return "auto", *BACKENDS


def choose(backend: str, plan: Plan, chains: int, sweeps: float) -> str:
    """Resolve "auto" by the size of the job alone, so that a seed gives the same result again.

    For that reason it never takes a card, which one machine has and the next lacks.
    """
    if one_of("backend", backend, choices()) != "auto":
        return backend
    work = sweeps * chains * plan.cost
    if sweeps and work <= _WORTH_COMPILING:
        # Categorical units make a batch for each number of states.
        calls = sum(1 + len(list(plan.layout.units.batches(units))) for units in plan.colours)
        work += sweeps * _CALL_OVERHEAD * calls
    return COMPILED if work > _WORTH_COMPILING and not BACKENDS[COMPILED].lacks(plan) else REFERENCE


def build(backend: str, plan: Plan, threads: int | None = None) -> Kernels[Any]:
    if lacking := BACKENDS[backend].lacks(plan):
        raise InvalidValueError(
            f"the {backend} backend has no kernel for {lacking[0]} units; use backend={REFERENCE!r}"
        )
    return resolve_name(BACKENDS[backend].kernels)(plan, threads)


def exact_kernels(backend: str) -> ExactKernels:
    found = BACKENDS[backend].exact
    assert found is not None
    return found


def arrays_of(backend: str) -> Arrays:
    """Where it works. Raises a `DeviceError` if this machine has no such place."""
    device = None if backend == "auto" else BACKENDS[backend].device
    return HOST if device is None else resolve_name(device)()
