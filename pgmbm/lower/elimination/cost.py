"""What exact inference may cost, and what it will."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from pgmbm.ir.arguments import Array, positive
from pgmbm.ir.errors import BudgetError

#: Rows are taken in batches of about this many bytes.
_BATCH_BYTES = 2**25


@dataclass(frozen=True, kw_only=True)
class Budget:
    """Limits on one exact query, which are checked before it starts.

    Parameters
    ----------
    seconds : float
        The estimated time. It follows from the model's structure, so every computer agrees on it.
    memory : float
        Bytes of working memory. A sum that needs more is done in slices, which takes longer.

    Examples
    --------
    >>> import pgmbm
    >>> program = pgmbm.compile(pgmbm.rbm(4, 3, rng=0), budget=pgmbm.Budget(seconds=60, memory=1e9))
    >>> round(program.log_partition(method="exact").value, 1)
    4.9
    """

    seconds: float = 20.0
    memory: float = 3e9

    def __post_init__(self) -> None:
        positive("a budget's seconds", self.seconds)
        positive("a budget's memory", self.memory)


@dataclass(frozen=True)
class Cost:
    """What an exact sum will take. It follows from structure alone, so every computer agrees.

    Attributes
    ----------
    method : str
        Closed form, multivariate normal, enumeration or elimination.
    width : int
        The most units that are enumerated together, beside the one being summed out.
    seconds, memory : float
        The estimated time, and bytes of working memory.
    slices : int
        How many times the sum is repeated, each time with some units fixed in another state.
    """

    method: str
    width: int
    seconds: float
    memory: float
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


class Task(NamedTuple):
    """What a kind of query takes, relative to log Z.

    `passes` multiplies the time. The other fields count copies of the same field of `Room`.
    """

    passes: int
    kept: int
    reused: int
    scratch: int


LOG_Z, STATES = Task(1, 0, 1, 1), Task(2, 1, 0, 1)
MOMENTS, SPREAD = Task(3, 1, 1, 2), Task(8, 0, 3, 2)


class Room(NamedTuple):
    """The bytes that a plan works in."""

    #: Whatever the task and the batch.
    fixed: float
    #: The rest are for each row or slice in a batch. All tables, as a backward pass needs them.
    kept: float = 0.0
    #: The tables that are alive at once, if each one's space is reused after it is read.
    reused: float = 0.0
    #: Temporaries of the largest step.
    scratch: float = 0.0

    def column(self, task: Task) -> float:
        """The bytes for one row or slice."""
        return task.kept * self.kept + task.reused * self.reused + task.scratch * self.scratch

    def least(self, task: Task) -> float:
        return self.fixed + self.column(task)

    def batch(self, task: Task, budget: Budget, folding: float = 0.0) -> int:
        """How many rows or slices to take at once, if each takes `folding` more bytes."""
        # One batch is still held while the next is made, with its temporaries.
        spare = min(_BATCH_BYTES, (budget.memory - self.fixed) / 3)
        return max(1, int(spare / max(1.0, folding + self.column(task))))


class SmallGraph(Protocol):
    """A backend's faster search for orders, on a graph small enough for a matrix of bits."""

    def eliminate(
        self, bias: Array, fill_weight: float, size_weight: float, max_bits: float
    ) -> tuple[Array, float, int, float, int]:
        """As `eliminate_greedily`."""

    def peel(self, max_bits: float) -> tuple[tuple[Array, float, int, float, int], Array]:
        """Eliminate for as long as some unit joins at most one new pair, which seldom does harm.

        It also gives the edges among the other units, which are numbered anew in their order.
        """

    def anneal(self, order: Array, moves: int, rng: np.random.Generator) -> Array:
        """An order that is likely to be cheaper."""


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
    small_graph: Callable[[Array, Array], SmallGraph] | None = None


#: Seconds for one array element to pass through a few of numpy's functions, and for one
#: multiply-add in BLAS.
ELEMENT_SECONDS = 8e-9
BLAS_SECONDS = 5e-11
#: Counts are clipped here, short of overflowing a float.
MAX_BITS = 900.0


def refusal(cost: Cost, budget: Budget) -> BudgetError:
    return BudgetError(
        f"exact inference is too costly ({cost}); the budget is {budget.seconds:g} s and "
        f'{_size(budget.memory)}. Give a larger budget, or estimate: method="ais" for log Z, '
        f'method="gibbs" for averages and samples, anneal for the best state'
    )


def _size(n_bytes: float) -> str:
    for name, unit in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if n_bytes >= unit:
            return f"{n_bytes / unit:.3g} {name}"
    return f"{n_bytes / 1e3:.3g} kB"
