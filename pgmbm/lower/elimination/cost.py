"""What exact inference may cost, and what it will."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pgmbm.ir.arguments import positive
from pgmbm.ir.errors import BudgetError


@dataclass(frozen=True)
class Budget:
    """Limits on one exact query: estimated `seconds`, and bytes of working `memory`."""

    seconds: float = 20.0
    memory: float = 3e9

    def __post_init__(self) -> None:
        positive("a budget's seconds", self.seconds)
        positive("a budget's memory", self.memory)


@dataclass(frozen=True)
class Cost:
    """An estimate made from structure alone, so the same on every computer."""

    method: str
    #: The most units that are enumerated together, beside the one being summed out.
    width: int
    seconds: float
    memory: float
    #: How many times the sum is repeated, each time with some units fixed in another state.
    slices: int = 1
    #: Planning stopped at a step this wide, so the figures are that step's alone.
    is_partial: bool = False

    def fits(self, budget: Budget) -> bool:
        return (
            not self.is_partial and self.seconds <= budget.seconds and self.memory <= budget.memory
        )

    def __str__(self) -> str:
        more, about = (" or more", "over") if self.is_partial else ("", "about")
        slices = f", in {self.slices:.6g} slices" if self.slices > 1 else ""
        return (
            f"{self.method}, width {self.width}{more}: {about} {self.seconds:.2g} s "
            f"and {_size(self.memory)} of memory{slices}"
        )


@dataclass(frozen=True)
class Machine:
    """How a backend runs the planner's own loops, and the seconds that its operations take."""

    compile: Callable[[Any], Any]
    #: One look-up of an edge while searching for an order.
    search: float
    #: Starting an elimination step, and then each entry of its product.
    step: float
    entry: float
    #: Summing one two-state unit in one state of an enumerated layer.
    leaf: float
    #: Bytes of temporaries for each entry of a step's product.
    scratch: float


#: Seconds for one array element to pass through a few of numpy's functions, and for one
#: multiply-add in BLAS.
ELEMENT_SECONDS = 8e-9
BLAS_SECONDS = 5e-11
#: Counts are clipped here, short of overflowing a float.
MAX_BITS = 900.0


def refusal(cost: Cost, budget: Budget) -> BudgetError:
    return BudgetError(
        f"exact inference is too costly ({cost}); the budget is {budget.seconds:g} s and "
        f'{_size(budget.memory)}. Estimate instead, with method="ais" or by sampling, '
        f"or give a larger budget"
    )


def _size(n_bytes: float) -> str:
    for name, unit in (("GB", 1e9), ("MB", 1e6)):
        if n_bytes >= unit:
            return f"{n_bytes / unit:.3g} {name}"
    return f"{n_bytes / 1e3:.3g} kB"
