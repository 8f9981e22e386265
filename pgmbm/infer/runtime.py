"""Where kernels run, and how long runs are cut up so that Python gets a turn."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pgmbm import backends
from pgmbm.backends.interface import Kernels
from pgmbm.ir.arguments import whole
from pgmbm.ir.errors import one_of
from pgmbm.lower.plan import Plan

# In units of `Plan.cost`: about a tenth of a second on each backend.
_BURST_WORK = {"numba": 4e9, "scipy": 1e8}


@dataclass(frozen=True)
class Runtime:
    backend: str = "auto"
    threads: int | None = None

    def __post_init__(self) -> None:
        one_of("backend", self.backend, ("auto", *backends.BACKENDS))
        if self.threads is not None:
            whole("threads", self.threads)

    def kernels(self, plan: Plan, chains: int, sweeps: float) -> Kernels[Any]:
        """Kernels for a job of this many chains and sweeps."""
        name = backends.choose(self.backend, plan, chains, sweeps)
        return backends.build(name, plan, self.threads)


def bursts(kernels: Kernels[Any], chains: int, steps: int, sweeps_each: int = 1) -> Iterator[slice]:
    """Runs of steps short enough for progress and Ctrl-C. No result depends on where they end."""
    work = max(chains, 32) * kernels.plan.cost * sweeps_each
    length = max(1, int(_BURST_WORK[kernels.name] / work))
    return (slice(first, min(first + length, steps)) for first in range(0, steps, length))
