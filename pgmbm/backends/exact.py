"""What each backend brings to exact inference. numba is imported only when a kernel is needed."""

from collections.abc import Callable
from functools import partial
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.model import Model
from pgmbm.lower.elimination.cost import Machine, SmallGraph
from pgmbm.lower.elimination.layers import Layers
from pgmbm.lower.elimination.plan import Buckets

if TYPE_CHECKING:
    from pgmbm.backends.scipy.exact.solver import Solver


def _interpreted(function: Any) -> Callable[..., Any]:
    """Python reads and writes memory views several times faster than arrays."""
    return lambda *given: function(*(x.data if isinstance(x, np.ndarray) else x for x in given))


def _compiled(function: Any) -> Any:
    from pgmbm.backends.numba.exact.orders import compiled

    return compiled(function)


def _bit_graph(edges: Array, bits: Array) -> SmallGraph:
    from pgmbm.backends.numba.exact.orders import BitGraph

    return BitGraph(edges, bits)


class ExactKernels(NamedTuple):
    #: What its steps cost, and how it plans.
    machine: Machine
    #: Each is "module:class".
    leaves: str
    passes: str

    def solver(
        self, model: Model, structure: Layers | Buckets | None, threads: int | None
    ) -> "Solver":
        """For a folded model."""
        from pgmbm.backends.scipy.exact import closed_form, elimination, enumeration

        if structure is None:
            is_coupled = 2 in model.products
            return closed_form.Normal(model) if is_coupled else closed_form.Independent(model.units)
        if isinstance(structure, Layers):
            leaves = partial(resolve_name(self.leaves), threads=threads)
            return enumeration.Enumeration(model.units, structure, leaves)
        passes = resolve_name(self.passes)(structure.schedule, threads)
        return elimination.Elimination(structure.tables, passes)


PLAIN = ExactKernels(
    Machine(_interpreted, search=2e-7, step=8e-5, entry=2e-8, leaf=1.2e-8, scratch=32),
    "pgmbm.backends.scipy.exact.enumeration:Leaves",
    "pgmbm.backends.scipy.exact.elimination:Passes",
)
FUSED = ExactKernels(
    Machine(
        _compiled,
        search=3e-8,
        step=2e-6,
        entry=1e-9,
        leaf=1.5e-10,
        scratch=0,
        small_graph=_bit_graph,
    ),
    "pgmbm.backends.numba.exact.enumeration:FusedLeaves",
    "pgmbm.backends.numba.exact.elimination:FusedPasses",
)
